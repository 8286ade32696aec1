"""One streaming route in Flask and in Django. Nothing here knows of meshtrace."""

import os

import django.conf
import flask
import requests
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path


def lines():
    with requests.post(f"{os.environ['ENGINE']}/api/chat", json={"model": "smol"}, stream=True) as response:
        yield from response.iter_lines()


in_flask = flask.Flask(__name__)
in_flask.add_url_rule("/health", "health", lambda: "ok")
in_flask.add_url_rule("/ask/<topic>", "ask", lambda topic: lines())

urlpatterns = [
    path("health", lambda request: HttpResponse("ok")),
    path("ask/<topic>", lambda request, topic: HttpResponse(lines())),
]
django.conf.settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
in_django, in_django_asgi = get_wsgi_application(), get_asgi_application()
