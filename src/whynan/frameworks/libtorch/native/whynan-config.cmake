# Defines whynan::whynan. Call find_package(Torch) first. The sources are compiled with the program's own libtorch.
if(TARGET whynan::whynan)
  return()
endif()

find_program(WHYNAN_PYTHON NAMES python3 python DOC "A Python that has whynan and torch, to diagnose a failed step")

add_library(whynan STATIC "${CMAKE_CURRENT_LIST_DIR}/hooks.cpp")
add_library(whynan::whynan ALIAS whynan)
target_compile_features(whynan PRIVATE cxx_std_20)
target_compile_definitions(whynan PRIVATE WHYNAN_LINKED "WHYNAN_PYTHON=\"${WHYNAN_PYTHON}\"")
target_compile_options(whynan PRIVATE -O2 -g1 -fno-fast-math)
target_include_directories(whynan PUBLIC "${CMAKE_CURRENT_LIST_DIR}/include")
target_link_libraries(whynan PRIVATE ${TORCH_LIBRARIES} ${CMAKE_DL_LIBS})

file(READ "${CMAKE_CURRENT_LIST_DIR}/hooks.cpp" _whynan_hooks)
string(REGEX MATCHALL "WHYNAN_[A-Z]+\\([A-Za-z_]+, \"_Z[A-Za-z0-9_]+" _whynan_hooks "${_whynan_hooks}")
list(TRANSFORM _whynan_hooks REPLACE ".*\"" "LINKER:--wrap=")
target_link_options(whynan INTERFACE ${_whynan_hooks})
unset(_whynan_hooks)
