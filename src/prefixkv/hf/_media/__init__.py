"""Images, video and audio: from what a request brings to the rows that a step computes.

sources      a file's bytes, or pixels or samples that are the engine's own
processing   the model's processor makes tensors of them, cut into tiles, and text for their placeholders
placing      each tile gets its runs of placeholders in the prompt, as media spans
features     the model's own forward pass turns a tile into what its decoder gets for those rows
library      remembers each of these stages, so that a hit skips them
"""
