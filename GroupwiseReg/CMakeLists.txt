slicerMacroBuildScriptedModule(
  NAME GroupwiseReg
  SCRIPTS GroupwiseReg.py
  RESOURCES Resources/Icons/GroupwiseReg.svg Resources/UI/GroupwiseReg.ui
  WITH_GENERIC_TESTS
  )

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT GroupwiseReg.py)
endif()
