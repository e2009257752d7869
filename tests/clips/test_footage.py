"""Videos and pictures, as phones, editors and broken downloads leave them."""

import struct
import tracemalloc
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from tests.clips.support import counting, noise, numbers, write_video
from trainer.errors import UserError
from trainer.io.footage import Framing, Span, read_clip, read_ending
from trainer.io.media import write_clip
from trainer.io.pictures import UnusableError

H264 = ("libx264", "yuv420p")


def framing(frames=1, height=16, width=16, stride=1):
    return Framing(frames=frames, height=height, width=width, frame_stride=stride)


def span(start, end):
    return Span(Fraction(start), Fraction(end))


def assert_near(got, wanted, tolerance):
    assert np.abs(got.astype(int) - wanted).max() <= tolerance


def cause_and_reason(path, *arguments):
    with pytest.raises(UnusableError) as raised:
        read_clip(path, *arguments)
    assert path.name in str(raised.value)
    return f"{raised.value.cause}: {raised.value.why}"


def test_a_stride_counts_frames_whatever_their_times(tmp_path):
    times = np.cumsum([0, 1, 30, 2, 2, 50, 1, 1, 9, 4]).tolist()
    path = write_video(tmp_path / "a.mp4", counting(10), times=times)
    assert numbers(read_clip(path, framing(4, stride=3))) == [0, 3, 6, 9]
    assert numbers(read_clip(path, framing(3), span("0.33", "0.86"))) == [3, 4, 5]
    assert "short: it gives 3 frames" in cause_and_reason(path, framing(4), span("0.33", "0.86"))
    assert "gives 5 frames at a stride of 2, and the clip needs 6" in cause_and_reason(
        path, framing(6, stride=2)
    )


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_a_span_starts_at_its_own_frame_not_at_a_key_frame(tmp_path, suffix):
    options = {"qp": "1", "g": "12", "bf": "3", "sc_threshold": "0"}
    times = range(500, 900, 4)
    path = write_video(
        tmp_path / f"a{suffix}", counting(100), times=times, codec=H264, options=options
    )
    for first in (0, 5, 11, 12, 55, 97):
        clip = read_clip(path, framing(2, stride=2), span(Fraction(first, 25), 4))
        assert numbers(clip) == [first % 50, first % 50 + 2]
    assert cause_and_reason(path, framing(), span(4, 4.4)).startswith("short: it gives 0 frames")


@pytest.mark.parametrize("suffix", [".avi", ".flv"])
def test_a_span_at_the_start_can_be_read_where_seeking_before_it_fails(tmp_path, suffix):
    path = write_video(tmp_path / f"a{suffix}", counting(50), codec=H264, options={"bf": "3"})
    for first in range(4):
        assert numbers(read_clip(path, framing(), span(Fraction(first, 25), 1))) == [first]


@pytest.mark.parametrize(("codec", "suffix"), [("rawvideo", ".avi"), ("smc", ".mov")])
def test_a_span_has_the_palette_that_came_with_the_first_frame(tmp_path, codec, suffix):
    palette = np.array([(255, red, 200, 30) for red in range(256)], np.uint8)
    with av.open(str(path := tmp_path / f"a{suffix}"), "w") as container:
        stream = container.add_stream(codec, rate=25, width=16, height=16, pix_fmt="pal8")
        for number in range(50):
            pixels = np.full((16, 16), number * 5, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray((pixels, palette), "pal8")))
        container.mux(stream.encode())
    assert_near(read_clip(path, framing(), span(1, 2)), [125, 200, 30], 1)


def test_a_clip_that_is_cut_already_is_not_cut_again(tmp_path):
    path = write_video(tmp_path / "a.mp4", counting(100), codec=H264)
    assert cause_and_reason(path, framing(), span(2, 6)).endswith("add --ignore-timestamps")


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_rotation_is_applied_before_the_crop(tmp_path, turns, mirrored):
    stored = noise(16, 40)
    path = write_video(
        tmp_path / "a.mp4",
        [stored],
        prepare=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored),
    )
    shown = np.rot90(stored, turns)[:, :: -1 if mirrored else 1]
    wanted = shown[10:30] if turns % 2 else shown[:, 10:30]
    assert_near(read_clip(path, framing(1, *wanted.shape[:2]))[0], wanted, 0)


@pytest.mark.parametrize("suffix", [".mp4", ".png"])
@pytest.mark.parametrize("size", [(90, 160), (160, 90), (6, 6), (44, 200)])
def test_any_shape_is_scaled_to_cover_and_cropped_at_the_centre(tmp_path, size, suffix):
    rows, columns = np.indices(size) / np.reshape(size, (2, 1, 1))
    ramps = (255 * np.stack([rows, columns, 1 - rows], -1)).astype(np.uint8)
    path = tmp_path / f"a{suffix}"
    write_video(path, [ramps]) if suffix == ".mp4" else Image.fromarray(ramps).save(path)
    height, width = (int(side * max(20 / size[0], 32 / size[1]) + 0.5) for side in size)
    top, left = (height - 20) // 2, (width - 32) // 2
    wanted = np.asarray(Image.fromarray(ramps).resize((width, height)))[top:, left:][:20, :32]
    got = read_clip(path, framing(1, 20, 32))[0]
    assert np.abs(got.astype(int) - wanted).mean() < 1.5


def test_pixels_that_are_not_square_are_stretched(tmp_path):
    stripes = np.repeat([0, 255, 255, 0], 4).astype(np.uint8)[None, :, None] * np.ones(
        (16, 1, 3), np.uint8
    )

    def twice_as_wide(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    clip = read_clip(write_video(tmp_path / "a.mp4", [stripes], prepare=twice_as_wide), framing())
    assert clip[0, :, 1:-1].min() > 240


@pytest.mark.parametrize("pixel_format", ["gray", "yuv420p10le", "yuvj420p", "yuv420p"])
def test_grey_deep_and_full_range_videos_keep_their_levels(tmp_path, pixel_format):
    frames = [np.full((16, 16, 3), level, np.uint8) for level in (20, 128, 235)]
    codec = ("ffv1" if pixel_format == "gray" else "libx264", pixel_format)
    path = write_video(tmp_path / "a.mkv", frames, codec=codec, options={"qp": "0"})
    assert_near(read_clip(path, framing(3, 8, 8)), np.stack(frames)[:, :8, :8], 2)


def test_a_transparent_video_lies_on_white(tmp_path):
    path = write_video(tmp_path / "a.mov", [np.full((16, 16, 4), (200, 0, 0, 128), np.uint8)])
    assert_near(read_clip(path, framing()), [227, 127, 127], 1)


def transparent_palette():
    picture = Image.new("P", (16, 16))
    picture.info["transparency"] = 0
    return picture


@pytest.mark.parametrize(
    ("name", "picture", "colour"),
    [
        ("grey.png", Image.new("L", (16, 16), 90), 90),
        ("deep.png", Image.new("I;16", (16, 16), 90 * 257), 90),
        ("deep.tif", Image.new("I;16B", (16, 16), 90 * 257), 90),
        ("alpha.webp", Image.new("RGBA", (16, 16), (9, 9, 9, 0)), 255),
        ("grey-alpha.png", Image.new("LA", (16, 16), (0, 128)), 127),
        ("palette.png", transparent_palette(), 255),
        ("print.JPG", Image.new("CMYK", (16, 16), (0, 255, 255, 0)), [255, 0, 0]),
    ],
)
def test_pictures_of_every_mode(tmp_path, name, picture, colour):
    picture.save(tmp_path / name)
    clip = read_clip(tmp_path / name, framing(frames=9))
    assert clip.shape == (1, 16, 16, 3)
    assert_near(clip, colour, 1)


def test_a_pictures_exif_rotation_is_applied(tmp_path):
    stored, exif = noise(16, 24), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(stored).save(tmp_path / "a.png", exif=exif)
    assert_near(read_clip(tmp_path / "a.png", framing(1, 24, 16))[0], np.rot90(stored, -1), 0)


def test_damaged_files_are_told_from_missing_ones(tmp_path):
    frames = list(noise(5, 64, 64))
    whole = write_video(tmp_path / "whole.mp4", frames, codec=H264).read_bytes()
    Image.fromarray(frames[0]).save(tmp_path / "whole.png")
    Image.fromarray(frames[0]).save(tmp_path / "whole.avif")
    Image.new("F", (8, 8)).save(tmp_path / "float.tif")
    middle = len(whole) // 2
    contents = {
        "empty.mp4": b"",
        "cut.mp4": whole[:middle],
        "hole.mp4": whole[:middle] + b"\xff" * 200 + whole[middle + 200 :],
        "page.mp4": b"<html>Not found</html>",
        "cut.png": (tmp_path / "whole.png").read_bytes()[:2000],
        "phone.heic": bytes(100),
        "hole.avif": (tmp_path / "whole.avif").read_bytes().replace(b"iloc", b"free"),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    for name in [*contents, "float.tif"]:
        assert cause_and_reason(tmp_path / name, framing(5)).startswith("damaged")
    assert cause_and_reason(tmp_path / "absent.mp4", framing()).startswith("missing")


def test_only_the_named_file_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    here = tmp_path.relative_to(tmp_path)
    write_video(tmp_path / "other.mp4", counting(9)[5:])
    write_video(tmp_path / "concat:other.mp4", counting(2))
    assert numbers(read_clip(here / "concat:other.mp4", framing())) == [0]
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert cause_and_reason(here / "list.mp4", framing()).startswith("damaged")


def test_memory_does_not_grow_with_the_frames_passed_over(tmp_path):
    path = write_video(tmp_path / "a.mp4", counting(300, 64, 64), options={"preset": "ultrafast"})
    peaks = []
    for stride in (1, 1, 299):
        tracemalloc.start()
        read_clip(path, framing(2, 64, 64, stride))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 64 * 64 * 3


def timed(frames):
    return framing(frames, stride=None)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".ts"])
@pytest.mark.parametrize(
    ("rate", "wanted"),
    [
        (8, [0, 0, 1, 2, 2, 3, 4]),
        (12, [0, 1, 2, 3, 4, 5, 6]),
        (Fraction(24000, 1001), [0, 2, 4, 6, 8, 10, 12]),
        (30, [0, 2, 5, 7, 10, 12, 15]),
        (60, [0, 5, 10, 15, 20, 25, 30]),
    ],
)
def test_twelve_frames_are_taken_per_second_at_any_rate(tmp_path, suffix, rate, wanted):
    options = {"qp": "1", "bf": "3", "b_strategy": "0"}
    frames = counting(wanted[-1] + 1)
    path = write_video(tmp_path / f"a{suffix}", frames, codec=H264, options=options, rate=rate)
    assert numbers(read_clip(path, timed(7))) == wanted
    assert numbers(read_ending(path, timed(3))) == wanted[-3:]
    assert "at 12 a second, and the clip needs 9" in cause_and_reason(path, timed(9))


def test_a_frame_stays_until_the_next_is_due(tmp_path):
    path = write_video(tmp_path / "a.mkv", counting(4), times=[0, 30, 32, 50])
    assert numbers(read_clip(path, timed(7))) == [0, 0, 0, 0, 2, 2, 3]


def test_an_ending_ends_with_the_very_last_frame(tmp_path):
    path = write_video(tmp_path / "a.mp4", counting(24), rate=60)
    assert numbers(read_ending(path, timed(3))) == [13, 18, 23]


def test_the_clock_of_joined_recordings_runs_on(tmp_path):
    options = {"qp": "1", "g": "12", "bf": "3"}
    halves = counting(25), counting(50)[25:]
    files = (write_video(tmp_path / "a.ts", half, codec=H264, options=options) for half in halves)
    (path := tmp_path / "joined.ts").write_bytes(b"".join(file.read_bytes() for file in files))
    for first in (5, 24, 30, 45):
        clip = read_clip(path, framing(3), span(Fraction(first, 25), 2))
        assert numbers(clip) == [first, first + 1, first + 2]
    assert "it ends at 2 s" in cause_and_reason(path, framing(), span(1, 3))


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_is_a_video_under_any_name(tmp_path, kind):
    first, *rest = map(Image.fromarray, counting(4))
    delays = {"duration": [80, 170, 80, 90], "lossless": True}
    first.save(tmp_path / "a.jpg", kind, save_all=True, append_images=rest, **delays)
    assert numbers(read_clip(tmp_path / "a.jpg", timed(5))) == [0, 1, 1, 2, 3]


@pytest.mark.parametrize("kind", ["GIF", "MPO", "TIFF"])
def test_a_picture_is_one_under_any_name_and_with_further_pages(tmp_path, kind):
    first, second = (Image.new("RGB", (16, 16), (level,) * 3) for level in (50, 200))
    pages = [] if kind == "GIF" else [second]
    first.save(tmp_path / "a.mp4", kind, save_all=True, append_images=pages)
    assert numbers(read_clip(tmp_path / "a.mp4", timed(2))) == [10]


def test_a_video_is_one_under_any_name(tmp_path):
    path = write_video(tmp_path / "a.mp4", counting(2)).rename(tmp_path / "a.png")
    assert numbers(read_clip(path, framing(2))) == [0, 1]


def test_a_heif_picture_is_not_taken_for_a_video_of_one_tile(tmp_path):
    path = write_video(tmp_path / "a.mp4", counting(1))
    path.write_bytes(path.read_bytes().replace(b"ftypisom", b"ftypheic"))
    assert cause_and_reason(path, framing()).startswith("unsupported: it is a HEIF")


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_a_webms_alpha_is_seen_and_what_it_hides_does_not_bleed(tmp_path, codec):
    pixels = np.zeros((64, 64, 4), np.uint8)
    pixels[:, 32:] = 255
    path = write_video(
        tmp_path / "a.webm", [pixels] * 9, codec=(codec, "yuva420p"), options={"auto-alt-ref": "0"}
    )
    assert read_clip(path, framing(2, 8, 8), span("0.2", "0.36")).min() > 245


def write_planes(path, planes, size=(16, 16), layout="yuv444p", **tags):
    """One frame of the given Y, Cb and Cr, which pass through no conversion of FFmpeg's."""
    depth = np.uint8 if layout == "yuv444p" else np.uint16
    frame = av.VideoFrame(size[1], size[0], layout)
    for plane, levels in zip(frame.planes, planes, strict=True):
        shape = (size[0], plane.line_size // depth().itemsize)
        plane.update(np.broadcast_to(np.array(levels, depth), shape).copy())
    with av.open(str(path), "w") as container:
        flags = tags.pop("options", {})
        stream = container.add_stream("libx264", options={"qp": "0", **flags})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *size, layout
        for name, value in tags.items():
            setattr(codec, name, value)
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


# RGB 200, 30, 40, by the equations of each standard.
RED_709, RED_601 = (73, 115, 202), (86, 107, 202)


@pytest.mark.parametrize(
    ("planes", "size", "tags"),
    [
        (RED_709, (16, 16), {"colorspace": 1}),
        (RED_709, (720, 1280), {}),
        (RED_601, (720, 1280), {"colorspace": 6}),
        (RED_601, (480, 640), {}),
        (RED_601, (16, 16), {"colorspace": 3, "color_trc": 3, "color_primaries": 3}),
    ],
)
def test_colours_follow_their_tag_or_else_the_videos_size(tmp_path, planes, size, tags):
    path = write_planes(tmp_path / "a.mp4", planes, size, **tags)
    assert_near(read_clip(path, framing()), [200, 30, 40], 2)


@pytest.mark.parametrize(
    ("transfer", "signals"),
    # Black, 18% grey, white paper and 1,000 cd/m², from BT.2408's table of signal levels.
    [(16, [0, 0.38, 0.58, 0.752]), (18, [0, 0.38, 0.75, 1])],
    ids=["PQ", "HLG"],
)
def test_hdr_keeps_its_mid_tones_and_its_highlights(tmp_path, transfer, signals):
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    shown = []
    for signal in signals:
        planes = (round(64 + 876 * signal), 512, 512)
        path = write_planes(tmp_path / "a.mp4", planes, layout="yuv444p10le", **tags)
        shown.append(read_clip(path, framing()).mean())
    black, grey, paper, peak = shown
    assert black < 2 and 220 < paper < 235 and peak > 253
    assert grey == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=2)


@pytest.mark.parametrize("suffix", [".png", ".avif"])
def test_an_hdr_picture_is_tone_mapped(tmp_path, suffix):
    path, tags = tmp_path / f"a{suffix}", PngImagePlugin.PngInfo()
    tags.add(b"cICP", bytes([9, 16, 0, 1]))
    # White paper, in PQ.
    Image.new("RGB", (16, 16), (148, 148, 148)).save(path, pnginfo=tags)
    path.write_bytes(path.read_bytes().replace(b"nclx\0\x01\0\x0d", b"nclx\0\x09\0\x10"))
    assert 220 < read_clip(path, framing()).mean() < 235


def test_a_wide_gamut_is_converted(tmp_path):
    # BT.709's red, in BT.2020's primaries, by BT.2087.
    red, green, blue = np.array([0.6274, 0.0691, 0.0164]) ** (1 / 2.4)
    luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
    planes = 64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 1}
    path = write_planes(tmp_path / "a.mp4", np.round(planes), layout="yuv444p10le", **tags)
    assert_near(read_clip(path, framing()), [255, 0, 0], 12)


def test_an_interlaced_frame_shows_one_moment(tmp_path):
    fields = np.tile([[16], [235]], (16, 1))
    options = {"flags": "+ildct"}
    path = write_planes(tmp_path / "a.mp4", (fields, 128, 128), (32, 32), options=options)
    assert_near(read_clip(path, framing()), 0, 2)


def test_a_colour_profile_is_applied_unless_it_is_faulty(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    for profile, colour in [(swapped, [0, 0, 200]), (b"no profile", [200, 0, 0])]:
        picture = Image.new("RGBA", (16, 16), (200, 0, 0, 255))
        picture.paste((0, 0, 0, 0), (0, 0, 16, 8))
        picture.save(tmp_path / "a.png", icc_profile=profile)
        [shown] = read_clip(tmp_path / "a.png", framing())
        assert_near(shown[8:], colour, 2)
        assert shown[:8].min() == 255


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize(
    ("kind", "count", "value"),
    [(10, 1, struct.pack("<2i", -1, 1)), (2, 8, b"72.0000\0"), (5, 9, b"")],
    ids=["negative", "text", "cut short"],
)
def test_an_odd_exif_tag_does_not_stop_the_rotation(tmp_path, suffix, kind, count, value):
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHII", 282, kind, count, 38)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4) + value
    stored = Image.new("L", (32, 32))
    stored.paste(255, (0, 0, 32, 16))
    stored.save(path := tmp_path / f"a{suffix}", exif=exif)
    assert_near(read_clip(path, framing(1, 32, 32))[0], np.rot90(stored.convert("RGB"), -1), 20)


def test_a_pngs_long_or_faulty_comments_are_ignored(tmp_path):
    comments = PngImagePlugin.PngInfo()
    comments.add_text("workflow", "x" * 2_000_000, zip=True)
    comments.add_text("author", "someone")
    Image.new("L", (16, 16), 50).save(path := tmp_path / "a.png", pnginfo=comments)
    path.write_bytes(path.read_bytes().replace(b"someone", b"another"))
    assert numbers(read_clip(path, framing())) == [10]


def test_a_videos_unused_metadata_is_ignored(tmp_path):
    exif = Image.Exif()
    exif[0x010F] = "a camera"
    Image.new("RGB", (16, 16), (50, 50, 50)).save(tmp_path / "a.jpg", exif=exif)
    with av.open(str(tmp_path / "a.mov"), "w") as container:
        stream = container.add_stream("mjpeg", width=16, height=16, pix_fmt="yuvj420p")
        packet = av.Packet((tmp_path / "a.jpg").read_bytes())
        packet.stream, packet.pts, packet.dts, packet.time_base = stream, 0, 0, Fraction(1, 24)
        container.mux(packet)
    assert numbers(read_clip(tmp_path / "a.mov", framing())) == [10]


def test_a_title_that_is_not_utf_8_is_no_damage(tmp_path):
    with av.open(str(path := tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", width=16, height=16)
        container.metadata["title"] = stream.metadata["title"] = "caf?"
        frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), 50, np.uint8), format="rgb24")
        container.mux([*stream.encode(frame), *stream.encode()])
    path.write_bytes(path.read_bytes().replace(b"caf?", "café".encode("latin-1")))
    assert numbers(read_clip(path, framing())) == [10]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_picture_or_video_is_refused_by_its_header(tmp_path, side):
    Image.new("L", (1, 1)).save(picture := tmp_path / "a.png")
    header, whole = b"IHDR" + struct.pack(">IIB4x", side, side, 8), picture.read_bytes()
    picture.write_bytes(whole[:12] + header + zlib.crc32(header).to_bytes(4) + whole[33:])
    assert "oversized: it has more than 134,217,728 pixels" in cause_and_reason(picture, framing())
    (video := tmp_path / "a.y4m").write_text("YUV4MPEG2 W12000 H12000 F1:1\nFRAME\n")
    assert "oversized: its frames have more than" in cause_and_reason(video, framing())


def test_a_huge_clip_is_refused():
    for size in [(4097, 1, 1), (1, 8193, 1), (49, 4096, 4096)]:
        with pytest.raises(UserError, match="The limits are 4,096 frames"):
            framing(*size)


def test_a_thin_video_is_not_scaled_whole(tmp_path):
    path = write_video(tmp_path / "a.mp4", counting(2, 2, 4096)[1:])
    assert numbers(read_clip(path, framing(1, 512, 512))) == [1]


def test_our_mp4s_say_what_their_colours_are_and_begin_with_their_index(tmp_path):
    clip = np.full((2, 720, 1280, 3), (200, 30, 40), np.uint8)
    write_clip(path := tmp_path / "a.mp4", clip, fps=12)
    content = path.read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    # BT.709's primaries and curve, BT.601's matrix, and limited range.
    assert b"colrnclx" + struct.pack(">3HB", 1, 1, 6, 0) in content
    with av.open(str(path)) as video:
        planes = next(video.decode()).planes
        assert_near(np.array([bytes(plane)[0] for plane in planes]), RED_601, 1)
    assert_near(read_clip(path, timed(2)), [200, 30, 40], 3)


@pytest.mark.parametrize("suffix", [".mp4", ".gif"])
def test_our_samples_are_read_back_frame_for_frame(tmp_path, suffix):
    write_clip(path := tmp_path / f"a{suffix}", np.stack(counting(49)), fps=12)
    assert numbers(read_clip(path, timed(49))) == list(range(49))
