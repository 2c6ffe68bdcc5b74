"""Names of the files in a worker's directory, through which the worker and the application communicate."""

PROCESS_ID = "process-id"
REQUEST = "request.json"
PROGRESS = "progress"  # One JSON line for each update: the completed fraction and the current step.
OUTPUT = "output.json"
ERROR_MESSAGE = "error-message"  # Written in place of OUTPUT if the input is unusable.
LOG = "log"
