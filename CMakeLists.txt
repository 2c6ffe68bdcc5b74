cmake_minimum_required(VERSION 3.20.6...3.28.0 FATAL_ERROR)

project(RegSure)

# A publisher fills in the three addresses: see docs/publishing.md.
set(EXTENSION_HOMEPAGE "")
set(EXTENSION_CONTRIBUTORS "The RegSure contributors")
set(EXTENSION_DESCRIPTION "Aligns medical images and says how far to trust the result. Also scores the overlap of segmentations, builds templates from groups, and corrects the motion of contrast series.")
set(EXTENSION_ICONURL "")
set(EXTENSION_SCREENSHOTURLS "")
set(EXTENSION_DEPENDS "NA")

find_package(Slicer REQUIRED)
include(${Slicer_USE_FILE})

add_subdirectory(RegConfidence)
add_subdirectory(RegOverlap)
add_subdirectory(GroupwiseReg)

# The library goes beside the modules. Listing ../src among a module's scripts would build, but install nothing.
set(library_root ${CMAKE_CURRENT_SOURCE_DIR}/src)
file(GLOB_RECURSE library_scripts RELATIVE ${library_root} CONFIGURE_DEPENDS ${library_root}/regsure/*.py)
file(GLOB_RECURSE library_resources RELATIVE ${library_root} CONFIGURE_DEPENDS
  ${library_root}/regsure/*.ui ${library_root}/regsure/*.js)
ctkMacroCompilePythonScript(
  TARGET_NAME RegSureLibrary
  SCRIPTS "${library_scripts}"
  RESOURCES "${library_resources}"
  SOURCE_DIR ${library_root}
  DESTINATION_DIR ${CMAKE_BINARY_DIR}/${Slicer_QTSCRIPTEDMODULES_LIB_DIR}
  INSTALL_DIR ${Slicer_INSTALL_QTSCRIPTEDMODULES_LIB_DIR}
  NO_INSTALL_SUBDIR
  )
install(FILES LICENSE DESTINATION ${Slicer_INSTALL_QTSCRIPTEDMODULES_LIB_DIR}/regsure COMPONENT RuntimeLibraries)

include(${Slicer_EXTENSION_GENERATE_CONFIG})
include(${Slicer_EXTENSION_CPACK})
