"""Every job by the name of its command. A job's module is imported only when the job is requested."""

from __future__ import annotations

import importlib

from .job_spec import JobSpec

# "module:attribute", relative to the package. The attribute is a public function, or a JobSpec that wraps one.
JOB_FUNCTIONS = {
    "rigid": "api.linear_registration:register_rigid",
    "affine": "api.linear_registration:register_affine",
    "elastic": "api.elastic_registration:register_elastic",
    "evaluate": "api.evaluation:evaluate_registration",
    "group": "api.group_registration:register_group",
    "extend-group": "api.group_extension:extend_group",
    "motion": "api.motion_correction:correct_motion",
    "curves": "api.motion_correction:measure_time_curves",
    "overlap": "api.label_overlap:overlap",
    "fuse": "api.label_fusion:fuse_labels",
    "segment": "api.atlas_segmentation:segment_from_atlases",
    "quality": "jobs.quality:score_or_rank_registrations",
    "apply": "api.transform_application:apply_transform",
    "convert-transform": "api.transform_conversion:convert_transform",
    "learn-prior": "jobs.prior:learn_prior_from_list",
    "demo": "jobs.demo:DEMO_JOB",
}


def load_job(name: str) -> JobSpec:
    """Import and return the job of the command ``name``."""
    module_name, _, attribute = JOB_FUNCTIONS[name].partition(":")
    job = getattr(importlib.import_module(f"..{module_name}", __package__), attribute)
    return JobSpec(name, job) if callable(job) else job
