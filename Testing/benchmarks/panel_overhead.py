"""Measures the time that a panel adds to the library's, its longest stall of the event loop, and Cancel's latency.

Arguments select cases by name. The panels run on the stand-ins, so rendering the views is not included.
"""

import sys
import tempfile
import time

import SimpleITK as sitk
import slicer

from benchmarks.common import ROOT, print_table, time_call
from benchmarks.peer_groups import list_subjects
from regsure.outputs.descriptors import ContentOutput
from regsure.scene.job_request import run_request
from regsure.scene.nodes import add_node, set_image
from slicer_scene import start_scene
from stand_ins.application import MODULES, start_application

REPEAT_COUNT = 2  # The faster run is reported.
POLL_INTERVAL_SECONDS = 0.005


def add_volumes(paths, kind):
    class_name = f"vtkMRML{kind}VolumeNode"
    return [set_image(add_node(slicer.mrmlScene, class_name, "brain"), sitk.ReadImage(path)) for path in paths]


def add_brain_pair():
    return dict(zip(("fixed", "moving"), add_volumes(list_subjects("brains", 2)[0], "Scalar"), strict=True))


def add_brain_labels():
    return {"maps": add_volumes(list_subjects("brains", 2)[1], "LabelMap")}


# The module, its form values, and the function that adds the inputs. Without one, the demo data are used.
CASES = {
    "rigid-demo": ("RegConfidence", {}, None),
    "overlap-demo": ("RegOverlap", {"mode": "overlap"}, None),
    "group-demo": ("GroupwiseReg", {"mode": "group"}, None),
    "sequence-demo": ("GroupwiseReg", {"mode": "sequence"}, None),
    "rigid-brains": ("RegConfidence", {}, add_brain_pair),
    "overlap-brains": ("RegOverlap", {}, add_brain_labels),
    "elastic-brains": ("GroupwiseReg", {"mode": "pair"}, add_brain_pair),
}


def compute_displayed_outputs(result):
    for output in (*result.list_outputs(), result.get_report_output()):
        if isinstance(output, ContentOutput) and output.key is not None:
            output.load()


def time_library(request):
    """Return the seconds for the job together with the outputs that a panel shows, and for the job alone."""
    result, job_seconds = time_call(run_request, request)
    return job_seconds + time_call(compute_displayed_outputs, result)[1], job_seconds


def time_panel(panel):
    """Return the seconds from Apply until the result is in the views, and the longest stall of the event loop."""
    start = time.perf_counter()
    stall_seconds = [time_call(panel.sharedUi.applyButton.click)[1]]
    while panel.jobController.worker is not None:
        stall_seconds.append(time_call(slicer.app.processEvents)[1])
        time.sleep(POLL_INTERVAL_SECONDS)
    assert "report" in panel.resultView.getNodes(), panel.sharedUi.statusLabel.text
    return time.perf_counter() - start, max(stall_seconds)


def time_cancel(panel, delay_seconds):
    panel.sharedUi.applyButton.click()
    time.sleep(delay_seconds)
    assert not panel.jobController.worker.has_exited()
    return time_call(panel.sharedUi.cancelButton.click)[1]


def measure_case(case):
    module_name, form_values, add_inputs = CASES[case]
    slicer.mrmlScene.Clear(0)
    panel = slicer.util.getModuleWidget(module_name).panel
    panel.setValues(**form_values, **(add_inputs() if add_inputs else {}))
    if add_inputs is None:
        panel.ui.demoButton.click()
    job = panel.prepareJob(panel.getValues())
    request = job.buildRequest(job.arguments)
    library_seconds, job_seconds = min(time_library(request) for _ in range(REPEAT_COUNT))
    panel_seconds, stall_seconds = min(time_panel(panel) for _ in range(REPEAT_COUNT))
    cancel_seconds = max(time_cancel(panel, delay) for delay in (0, job_seconds / 2))
    overhead_seconds = panel_seconds - library_seconds
    return [case, job_seconds, library_seconds, panel_seconds, overhead_seconds, stall_seconds, cancel_seconds]


def main():
    with tempfile.TemporaryDirectory() as cache_directory:
        logic = start_scene(cache_directory)
        application = start_application(logic, [ROOT / name for name in MODULES])
        rows = [measure_case(case) for case in sys.argv[1:] or CASES]
        application.stop()
    print_table(["Seconds", "Job alone", "With maps and report", "Panel", "Overhead", "Longest stall", "Cancel"], rows)


if __name__ == "__main__":
    main()
