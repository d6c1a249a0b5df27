"""Saves the head of a trained ranker as the file that ``model.head.pretrained`` takes.

python projects/ranker/extract_head.py WORK_DIR FILE.safetensors
"""

import sys
from pathlib import Path

from safetensors.torch import save_file

from grounding_zoo.models.coverage import select_prefix
from grounding_zoo.weights.checkpoint import read_checkpoint

if __name__ == "__main__":
    work_dir, output_path = map(Path, sys.argv[1:])
    save_file(select_prefix(read_checkpoint(work_dir).state_dict, "head."), output_path)
