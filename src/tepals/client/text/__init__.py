"""From words to tokens and back: what `tepals chat` and the gateway share."""
