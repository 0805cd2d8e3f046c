"""Decoding color images of more than 8 bits per channel with imagecodecs. Pillow keeps only the upper 8."""

import numpy as np
from PIL import Image, PpmImagePlugin, TiffImagePlugin

_PNG_BIT_DEPTH_OFFSET = 24  # in the file header
_TIFF_SEPARATE_PLANES = 2


def decode_high_bit_depth(data: bytes, image: Image.Image) -> np.ndarray | None:
    """Decode the file content `data`, which Pillow has opened as `image`, at its full bit depth.

    Returns:
        An array of shape [height, width, channels], or None if Pillow decodes this file without loss.
    """
    if image.format == "PNG":
        bit_depth = data[_PNG_BIT_DEPTH_OFFSET]
        # Pillow also ignores the transparent level of a 2-bit or 4-bit grayscale file.
        loses_transparency = image.mode == "L" and bit_depth < 8 and "transparency" in image.info
        if loses_transparency or (bit_depth == 16 and image.mode in ("RGB", "RGBA", "LA")):
            import imagecodecs

            return imagecodecs.png_decode(data)
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode in ("RGB", "RGBA"):
        if max(image.tag_v2[TiffImagePlugin.BITSPERSAMPLE]) > 8:
            return _decode_tiff(data, image.tag_v2)
    elif image.format == "JPEG2000" and image.mode in ("RGB", "RGBA"):
        import imagecodecs

        values = imagecodecs.jpeg2k_decode(data)
        return None if values.dtype == np.uint8 else values
    elif isinstance(image, PpmImagePlugin.PpmImageFile) and image.mode == "RGB":
        decoder, _, offset, arguments = image.tile[0]
        # A maximum value above 255 means that uncompressed big-endian 16-bit samples follow the header.
        if decoder == "ppm" and isinstance(arguments, tuple) and arguments[-1] > 255:
            return np.ndarray((image.height, image.width, 3), ">u2", data, offset).astype(np.uint16)
    return None


def _decode_tiff(data: bytes, tags: TiffImagePlugin.ImageFileDirectory_v2) -> np.ndarray:
    import imagecodecs

    values = imagecodecs.tiff_decode(data, index=0)
    if tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == _TIFF_SEPARATE_PLANES:
        values = np.moveaxis(values, 0, 2)
    # A fourth channel that is not marked as alpha, such as infrared, is dropped.
    has_alpha = any(tags.get(TiffImagePlugin.EXTRASAMPLES, ()))
    return values[..., : 4 if has_alpha else 3]
