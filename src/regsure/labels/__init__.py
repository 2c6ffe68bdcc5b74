"""Label maps in run-length encoding: decoding, matching, resampling and fusion."""
