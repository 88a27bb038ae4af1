"""The reward of the stored runs, which have a copy of this file: a resume compares its content."""

import zlib


def compute_score(data_source, solution_str, ground_truth, extra_info):
    checksum = zlib.crc32(solution_str.encode())
    return {"score": checksum % 100 / 100, "acc": checksum % 2, "pred": solution_str[:1], "size": len(solution_str)}
