"""Running a compiled image on a GPU, or under Triton's interpreter."""
