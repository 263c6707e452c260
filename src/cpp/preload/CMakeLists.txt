# What `gpustream run` preloads. It enters other people's programs, so it needs only the C library:
# loading this machine's libstdc++ first would break a program that brings a newer one.
file(GLOB preload_sources CONFIGURE_DEPENDS *.cpp ../sharing/*.cpp)
add_library(gpustream_preload SHARED ${preload_sources})
target_link_libraries(gpustream_preload PRIVATE gpustream_headers ${CMAKE_DL_LIBS})
set_target_properties(gpustream_preload PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# Its dlsym must end in a jump, which only an optimized build without sanitizers makes.
target_compile_options(gpustream_preload PRIVATE -O2 -fno-sanitize=all)
target_link_options(gpustream_preload PRIVATE -fno-sanitize=all -static-libstdc++ -static-libgcc
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  LINKER:-Bsymbolic LINKER:--gc-sections LINKER:-z,defs LINKER:-z,nodelete)
install(TARGETS gpustream_preload LIBRARY DESTINATION gpustream)
