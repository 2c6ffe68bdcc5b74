slicerMacroBuildScriptedModule(
  NAME RegOverlap
  SCRIPTS RegOverlap.py
  RESOURCES Resources/Icons/RegOverlap.svg Resources/UI/RegOverlap.ui
  WITH_GENERIC_TESTS
  )

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT RegOverlap.py)
endif()
