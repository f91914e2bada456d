# llama-server links mtmd, the library for pictures and audio. No benchmark runs it, and optimising it takes minutes.
cmake_language(DEFER CALL target_compile_options mtmd PRIVATE -O0 -fvisibility-inlines-hidden)

# It exports only its own functions, so that libllama does not bind to its unoptimised copies of standard templates.
file(WRITE ${CMAKE_BINARY_DIR}/mtmd.map "{ global: *mtmd*; local: *; };")
cmake_language(DEFER CALL target_link_options mtmd PRIVATE LINKER:--version-script=${CMAKE_BINARY_DIR}/mtmd.map)
