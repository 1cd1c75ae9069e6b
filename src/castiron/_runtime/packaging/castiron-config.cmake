# Defines castiron::castiron, and castiron::runner for castiron_runner_main.
if(TARGET castiron::castiron)
  return()
endif()
get_filename_component(_castiron_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(castiron::castiron SHARED IMPORTED)
if(WIN32)
  add_library(castiron::runner SHARED IMPORTED)
  set_target_properties(castiron::castiron PROPERTIES
    IMPORTED_LOCATION "${_castiron_prefix}/bin/castiron.dll"
    IMPORTED_IMPLIB "${_castiron_prefix}/lib/castiron.lib")
  set_target_properties(castiron::runner PROPERTIES
    IMPORTED_LOCATION "${_castiron_prefix}/bin/castiron_runner.dll"
    IMPORTED_IMPLIB "${_castiron_prefix}/lib/castiron_runner.lib")
else()
  add_library(castiron::runner STATIC IMPORTED)
  if(APPLE)
    set_target_properties(castiron::castiron PROPERTIES
      IMPORTED_LOCATION "${_castiron_prefix}/lib/libcastiron.dylib"
      IMPORTED_SONAME "@rpath/libcastiron.dylib")
  else()
    set_target_properties(castiron::castiron PROPERTIES
      IMPORTED_LOCATION "${_castiron_prefix}/lib/libcastiron.so"
      IMPORTED_SONAME libcastiron.so)
  endif()
  set_target_properties(castiron::runner PROPERTIES
    IMPORTED_LOCATION "${_castiron_prefix}/lib/libcastiron_runner.a")
endif()
set_target_properties(castiron::castiron PROPERTIES
  INTERFACE_INCLUDE_DIRECTORIES "${_castiron_prefix}/include")
set_target_properties(castiron::runner PROPERTIES INTERFACE_LINK_LIBRARIES castiron::castiron)

unset(_castiron_prefix)
