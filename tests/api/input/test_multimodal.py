"""Files as people save them, and each family's tiles and tokens against transformers'."""

import io
import struct
import zlib

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from num2words import num2words
from PIL import ExifTags, Image, ImageFile, ImageOps

from baton.api.input.multimodal import images, videos
from baton.api.input.multimodal.attachments import MediaNotFetchedError
from baton.api.input.multimodal.smolvlm import in_words
from baton.api.model import ServedModel
from baton.api.openai.protocol import ChatRequest
from baton.utils.errors import RequestError
from tests.api.scripted import card_of
from tests.support.vision import FAMILIES, asking, picture, reference_inputs, reference_video_inputs, saved, video

PICTURE = picture(60, 40)
FRAMES = [picture(64, 48, seed) for seed in range(7)]


def difference(one, other):
    assert one.size == other.size and one.mode == "RGB"
    return np.abs(np.asarray(one, int) - np.asarray(other.convert("RGB"), int)).mean()


def job_for(model, *parts):
    request = ChatRequest.model_validate({"messages": asking(*parts)})
    with pytest.raises(MediaNotFetchedError):
        request.create_output("id", model)
    return request.create_output("id", model.with_media({})).prompts[0].job


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("PNG", "RGB", {}),
        ("PNG", "L", {}),
        ("PNG", "P", {}),
        ("PNG", "1", {}),
        ("JPEG", "RGB", {"quality": 95, "progressive": True}),
        ("JPEG", "L", {"quality": 95}),
        ("JPEG", "CMYK", {"quality": 95}),
        ("MPO", "RGB", {"quality": 95, "save_all": True, "append_images": [picture(9, 9)]}),
        ("WEBP", "RGB", {"lossless": True}),
        ("WEBP", "RGB", {"quality": 95, "save_all": True, "append_images": [picture(60, 40, 1)]}),
        ("GIF", "P", {}),
    ],
)
def test_a_file_gives_the_image_that_was_saved(kind, mode, options):
    original = PICTURE.convert(mode)
    assert difference(images.decode(saved(original, kind, **options)), original) < 4


def test_sixteen_bits_of_grey_are_scaled_and_not_clipped():
    grey = PICTURE.convert("L")
    assert difference(images.decode(saved(Image.fromarray(np.asarray(grey, np.uint16) * 257))), grey) == 0


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("PNG", "P"), ("WEBP", "RGBA")])
def test_what_is_transparent_is_white(kind, mode):
    clear = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    clear.paste((0, 0, 0, 255), (0, 0, 4, 8))
    decoded = images.decode(saved(clear.convert(mode), kind, lossless=True))
    assert (decoded.getpixel((1, 1)), decoded.getpixel((6, 1))) == ((0, 0, 0), (255, 255, 255))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize(("orientation", "degrees"), [(3, 180), (6, 90), (8, 270)])
def test_a_photograph_is_turned_upright(kind, orientation, degrees):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    content = saved(PICTURE.rotate(degrees, expand=True), kind, exif=exif, quality=95)
    assert images.measure(content) == PICTURE.size and difference(images.decode(content), PICTURE) < 4


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_read_as_pillow_reads_it_although_another_tag_has_the_wrong_type(orientation):
    tags = (ExifTags.Base.Orientation, 3, 1, orientation), (ExifTags.Base.XResolution, 2, 3, 0x3237)
    exif = (
        b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + b"".join(struct.pack("<HHII", *each) for each in tags) + bytes(4)
    )
    (tagged := PICTURE.copy()).getexif()[ExifTags.Base.Orientation] = orientation
    content, expected = saved(PICTURE, "PNG", exif=exif), ImageOps.exif_transpose(tagged)
    assert images.measure(content) == expected.size and difference(images.decode(content), expected) == 0


def test_measuring_a_png_decodes_no_pixel(monkeypatch):
    content = saved(PICTURE)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded"))
    assert images.measure(content) == PICTURE.size


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
@settings(max_examples=60)
@given(st.floats(0, 0.9), st.binary(max_size=3))
def test_a_file_that_is_cut_off_is_rejected_and_a_damaged_one_raises_nothing_else(kind, share, noise):
    content = saved(PICTURE, kind)
    at = int(share * len(content))
    with pytest.raises(RequestError, match="cut off"):
        images.decode(content[:at])
    try:
        assert images.decode(content[:at] + noise + content[at + len(noise) :]).mode == "RGB"
    except RequestError as error:
        assert error.code == "invalid_request"


@pytest.mark.parametrize(("width", "height"), [(9000, 9000), (50_000, 50_000), (4000, 2)])
def test_a_size_beyond_the_limits_is_rejected_from_the_header(width, height):
    content = saved(PICTURE)
    header = b"IHDR" + width.to_bytes(4) + height.to_bytes(4) + content[24:29]
    with pytest.raises(RequestError, match="pixels"):
        images.measure(content[:12] + header + zlib.crc32(header).to_bytes(4) + content[33:])


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("avi", "mpeg4")])
def test_a_video_is_counted_and_sampled(container, codec):
    clip = videos.measure(content := video(FRAMES, 2, container, codec))
    assert (clip, clip.sample(1, 64), clip.sample(1, 2)) == ((7, 2, 7 * 64 * 48), [0, 2, 4, 6], [0, 6])
    assert all(difference(*pair) < 6 for pair in zip(videos.decode(content, [0, 4]), FRAMES[::4], strict=True))


def test_a_video_from_a_phone_is_turned_upright():
    (frame,) = videos.decode(video([FRAMES[0].rotate(90, expand=True)] * 2, rotation=-90), [0])
    assert difference(frame, FRAMES[0]) < 6


def test_a_video_that_is_cut_off_too_long_or_a_playlist_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "private.mp4").write_bytes(whole := video(FRAMES))
    playlist = f"ffconcat version 1.0\nfile {tmp_path}/private.mp4\n".encode()
    for content in (whole[:-300], video(FRAMES, container="avi", codec="mpeg4")[:-900], playlist, saved(PICTURE), b""):
        with pytest.raises(RequestError, match="cut off"):
            videos.measure(content)
    monkeypatch.setattr(videos, "MAX_FRAMES", 6)
    with pytest.raises(RequestError, match="too long"):
        videos.measure(whole)


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_tiles_equal_transformers_at_any_size(vision_model, family):
    model = ServedModel(card_of(folder := vision_model(family)))

    @settings(max_examples=40)
    @given(st.integers(4, 300), st.integers(4, 300))
    def check(width, height):
        parts = "Look: ", picture(width, height), " Well?"
        job, expected = job_for(model, *parts), reference_inputs(folder, *parts, do_normalize=False, do_rescale=False)
        assert job.prompt == expected["input_ids"][0].tolist()
        tiles = np.stack([np.asarray(tile) for view in model.processor.tiles(job.media[0]) for tile in view])
        assert np.array_equal(tiles.transpose(0, 3, 1, 2), expected["pixel_values"].reshape(-1, 3, 32, 32))

    check()


def test_a_videos_text_is_smolvlms_and_is_made_without_decoding_it(vision_model, monkeypatch):
    model = ServedModel(card_of(folder := vision_model("idefics3")))
    expected = reference_video_inputs(folder, content := video(FRAMES), [0, 2, 4, 6], 2, "Well?")["input_ids"][
        0
    ].tolist()
    monkeypatch.setattr(videos, "decode", None)
    ours, theirs = model.decode(job_for(model, content, "Well?").prompt), model.decode(expected)
    assert (
        ours.partition("user\n")[2].partition("Well?")[0] == theirs.partition("User: ")[2].partition("Well?")[0] != ""
    )
    assert [in_words(number) for number in range(257)] == [num2words(number) for number in range(257)]


def test_the_limit_on_pixels_is_for_all_of_a_requests_videos(vision_model, monkeypatch):
    model, clip = ServedModel(card_of(vision_model("llava"))), video(FRAMES[:2])
    monkeypatch.setattr(videos, "MAX_ALL_PIXELS", 3 * 64 * 48)
    assert job_for(model, clip, "Well?").media
    with pytest.raises(RequestError, match=r"attachment 2 .* pixels in all"):
        job_for(model, clip, clip, "Well?")


def test_a_frame_of_another_size_than_the_containers_has_the_same_limits():
    with av.open(file := io.BytesIO(), "w", "avi") as output:
        stream = output.add_stream("mjpeg", 1, width=60, height=40, pix_fmt="yuvj420p")
        for number, image in enumerate([PICTURE, picture(4000, 2)]):
            packet = av.Packet(saved(image, "JPEG"))
            packet.stream, packet.pts, packet.dts = stream, number, number
            output.mux(packet)
    assert videos.measure(file.getvalue()).frames == 2
    with pytest.raises(RequestError, match="4000 x 2"):
        list(videos.decode(file.getvalue(), [0, 1]))
