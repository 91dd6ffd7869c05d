"""Runs an unchanged single-process Keras script data-parallel: every rank runs all of it, and they share each batch."""
