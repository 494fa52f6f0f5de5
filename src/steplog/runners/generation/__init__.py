"""The parts of the decoders."""
