"""Serve app.py, with the model at OPENAI_BASE_URL if that is set, and otherwise with a scripted model."""

import argparse
import os
import secrets
from pathlib import Path

import uvicorn
from scripted_model import start_scripted_model

SECRET_PATH = Path("chat.secret")


def load_secret() -> str:
    """Return the key that signs session cookies. It is kept in a file, so that sessions survive a restart."""
    SECRET_PATH.touch(mode=0o600)
    if not SECRET_PATH.read_text().strip():
        SECRET_PATH.write_text(secrets.token_urlsafe(32))
    return SECRET_PATH.read_text().strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=1, help="the number of server processes")
    arguments = parser.parse_args()

    os.environ["CHAT_SECRET"] = os.environ.get("CHAT_SECRET") or load_secret()
    if not os.environ.get("OPENAI_BASE_URL"):
        print("OPENAI_BASE_URL is not set, so a scripted model will reply.", flush=True)
        # The page shows a notice if the model has this name.
        os.environ.update(OPENAI_BASE_URL=start_scripted_model(), OPENAI_API_KEY="", CHAT_MODEL="scripted")
        os.environ.setdefault("CHAT_MAX_TOKENS", "4000")  # A few long replies then cause a compaction.
    # The client requires a key, even for a local server that ignores it.
    os.environ["OPENAI_API_KEY"] = os.environ.get("OPENAI_API_KEY") or "unused"
    uvicorn.run("app:app", app_dir=str(Path(__file__).parent), access_log=False, **vars(arguments))


if __name__ == "__main__":
    main()
