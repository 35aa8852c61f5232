"""Test vectors: the codes that go into a layer and come out of it, for checking hardware."""
