"""The forms that an exported model takes: one pass, a sentence model, a decoder, an encoder-decoder."""
