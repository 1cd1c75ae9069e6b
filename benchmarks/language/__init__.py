"""Language models: castiron against llama.cpp, and the memory that compiling takes."""
