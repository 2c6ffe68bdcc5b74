slicerMacroBuildScriptedModule(
  NAME RegConfidence
  SCRIPTS RegConfidence.py
  RESOURCES Resources/Icons/RegConfidence.svg Resources/UI/RegConfidence.ui
  WITH_GENERIC_TESTS
  )

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT RegConfidence.py)
endif()
