# llama-server links mtmd, the library for pictures and audio. No benchmark runs it, and optimising it takes minutes.
# Its inline functions are hidden, so that no other library binds to their unoptimised copies.
cmake_language(DEFER CALL target_compile_options mtmd PRIVATE -O0 -fvisibility-inlines-hidden)
