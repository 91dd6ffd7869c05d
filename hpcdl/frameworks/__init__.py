"""One folder for each deep learning framework. Nothing else in the package imports one."""
