from tests.cuda.fake import fake_cuda
from tests.stand_ins.fixtures import listed_gpu, over_stand_ins, real_gpu, stand_in_folder, stand_ins

__all__ = ["fake_cuda", "listed_gpu", "over_stand_ins", "real_gpu", "stand_in_folder", "stand_ins"]
