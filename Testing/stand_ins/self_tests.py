"""``python -m stand_ins.self_tests DIRECTORY...`` runs the self-tests of the modules in those directories."""

import sys
import tempfile
import unittest

from slicer_scene import start_scene
from stand_ins.application import start_application
from stand_ins.pythonqt import SWALLOWED_ERRORS


def main(directories):
    with tempfile.TemporaryDirectory() as cache_directory:
        logic = start_scene(cache_directory)
        application = start_application(logic, directories)
        if "SimpleITK" in sys.modules:
            SWALLOWED_ERRORS.append("Loading the modules imported SimpleITK, which slows every start of Slicer.")
        modules = application.modules.values()
        suites = [unittest.defaultTestLoader.loadTestsFromModule(module.source) for module in modules]
        result = unittest.TextTestRunner(sys.stdout, verbosity=2).run(unittest.TestSuite(suites))
        application.stop()
    print(*SWALLOWED_ERRORS, f"Library: {sys.modules['regsure'].__file__}", sep="\n")
    return 0 if result.wasSuccessful() and not SWALLOWED_ERRORS else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
