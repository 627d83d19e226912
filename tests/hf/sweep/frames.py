"""A video processor for Qwen's models where torchvision, which transformers' own need, is not installed."""

import numpy as np
import torch
import transformers


class PlainVideoProcessor:
    """Cuts frames into patches as they are, so their sides must be multiples of 28."""

    merge_size = temporal_patch_size = 2
    do_sample_frames = True

    def sample_frames(self, metadata, num_frames=4, **_):
        return np.linspace(0, metadata.total_num_frames - 1, num_frames).round().astype(int)

    def __call__(self, videos, video_metadata, do_sample_frames=True, **_):
        patches, grids = [], []
        for frames, metadata in zip(videos, video_metadata):
            if do_sample_frames:
                metadata.frames_indices = self.sample_frames(metadata).tolist()
                frames = frames[metadata.frames_indices]
            pixels = torch.tensor(frames.copy()) / 127.5 - 1
            count, height, width = len(pixels) // 2, pixels.shape[1] // 28, pixels.shape[2] // 28
            pixels = pixels.view(count, 2, height, 2, 14, width, 2, 14, 3).permute(0, 2, 5, 3, 6, 8, 1, 4, 7)
            patches.append(pixels.reshape(count * height * width * 4, -1))
            grids.append([count, height * 2, width * 2])
        tensors = {"pixel_values_videos": torch.cat(patches), "video_grid_thw": torch.tensor(grids)}
        return transformers.BatchFeature({**tensors, "video_metadata": video_metadata})
