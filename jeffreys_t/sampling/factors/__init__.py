"""The sampler for a design with a large fixed factor, at a cost linear in its levels."""
