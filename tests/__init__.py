"""A regular package, so that no installed one of this name, such as opensimplex's, hides it."""
