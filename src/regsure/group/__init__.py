"""Groupwise registration: unbiased deformable templates, and simultaneous linear poses for cohorts and mosaics."""
