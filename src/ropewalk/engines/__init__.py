"""Describing a call, and the generic, CPU and GPU engines that compute it. They see a `Plan`, never a scheme."""

# Imported from the start, so that it notices a fork that comes before the first rotation.
from ropewalk.engines.cpu import threads as threads
