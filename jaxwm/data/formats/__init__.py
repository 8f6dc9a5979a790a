"""One reader per family of dataset formats. Each yields `Recording`s."""
