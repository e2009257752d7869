"""The largest sizes that the trainer accepts."""

# For a clip that is encoded or sampled.
MAX_FRAMES = 4096
MAX_SIDE = 8192
# Frames × height × width: 1.5 GiB as bytes, or ten seconds of 1080p at 24 frames a second.
MAX_CLIP_PIXELS = 2**29
MAX_FPS = 1000
# Codes in one clip. URSA's videos have 33,280, and attention's cost grows with the square.
MAX_CODES = 2**21

MAX_PROMPT_TOKENS = 2**15
MAX_SAMPLER_STEPS = 10_000
# For one `sample` command, one pool, or one set in an evaluation.
MAX_SAMPLES = 1_000_000

# For input files. Phones' photos have up to 108 million pixels, and 8K video 35 million.
MAX_PICTURE_PIXELS = 2**27
MAX_VIDEO_FRAME_PIXELS = 2**26
