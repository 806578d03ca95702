from tests.stand_ins.fixtures import listed_gpu, real_gpu, stand_in_folder, stand_ins

__all__ = ["listed_gpu", "real_gpu", "stand_in_folder", "stand_ins"]
