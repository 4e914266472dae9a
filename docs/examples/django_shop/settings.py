"""eventloom from Django. docs/frameworks.md describes it. Connects as PGHOST etc. say."""

import os
import secrets

SECRET_KEY = secrets.token_hex()    # the example signs nothing
ALLOWED_HOSTS = ["localhost"]
INSTALLED_APPS = ["shop"]
ROOT_URLCONF = "shop.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": {
    "ENGINE": "django.db.backends.postgresql",
    "NAME": os.environ["PGDATABASE"],
    "ATOMIC_REQUESTS": True,    # for other views; those of shop.scope do without it
}}
