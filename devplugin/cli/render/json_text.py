"""What `-o json` prints."""

import msgspec


def json_text(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()
