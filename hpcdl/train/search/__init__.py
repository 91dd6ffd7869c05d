"""The ranks of a search or an ensemble, which train one trial after another."""
