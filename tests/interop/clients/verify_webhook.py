"""Checks a post with the Standard Webhooks library. Its headers and body come on standard input."""

import json
import sys

from standardwebhooks import Webhook

call = json.load(sys.stdin)
print(Webhook(sys.argv[1]).verify(call["text"], call["headers"])["payload"])
