"""The logic classes' signatures, which are written out for ``help()``, match the jobs that they run."""

import inspect
import pydoc

import pytest

from regsure.jobs.registry import load_job

# The jobs behind each console call, and their flags that the call derives from its nodes.
CONSOLE_CALLS = {
    "RegConfidence.register": (["rigid", "affine", "elastic"], set()),
    "RegConfidence.evaluate": (["evaluate"], set()),
    "GroupwiseReg.registerPair": (["rigid", "affine", "elastic"], set()),
    "GroupwiseReg.registerGroup": (["group"], {"images"}),
    "GroupwiseReg.extendGroup": (["extend-group"], {"images"}),
    "GroupwiseReg.correctMotion": (["motion"], {"frames"}),
    "GroupwiseReg.measureCurves": (["curves"], set()),
    "RegOverlap.overlap": (["overlap"], {"label_maps", "transforms"}),
    "RegOverlap.fuseLabels": (["fuse"], {"label_maps", "transforms"}),
    "GroupwiseReg.segmentFromAtlases": (["segment"], {"image", "atlas_images"}),
    "RegOverlap.quality": (["quality"], {"images", "registrations"}),
}


def get_logic_class(application, module_name):
    return getattr(application.modules[module_name].source, f"{module_name}Logic")


@pytest.mark.parametrize("call", CONSOLE_CALLS)
def test_console_call_has_every_flag_of_its_commands_with_the_same_default(application, call):
    module_name, method_name = call.split(".")
    job_names, derived_flags = CONSOLE_CALLS[call]
    method = getattr(get_logic_class(application, module_name)(), method_name)
    parameters = inspect.signature(method).parameters
    assert all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values())
    assert all(name in method.__doc__ for name in parameters)
    flags = [flag for job_name in job_names for flag in load_job(job_name).flags if flag.name not in derived_flags]
    assert {flag.name for flag in flags} - parameters.keys() == set()
    for flag in flags:
        assert parameters[flag.name].default in (None, inspect.Parameter.empty, flag.default), flag.name


def test_help_lists_the_options_and_each_methods_own_default(application):
    help_text = pydoc.plain(pydoc.render_doc(get_logic_class(application, "GroupwiseReg")))
    signature = next(line for line in help_text.split("registerPair(")[1:] if line.lstrip(" |\n").startswith("self"))
    assert "= 'elastic'" in signature and "smoothness" in signature and "scene" not in signature.split(")")[0]
