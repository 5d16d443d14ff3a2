"""moto and a Cloud Storage emulator behind one unreliable front, which prints a line when ready.

botocore checks each signature. Compute Engine has no emulator, so its few calls are answered here.
`/state` tells what is stored, and `/refuse` makes the next image fail.
`/deposit` stores a secret, and `/machines` names one machine that runs and one that is gone.
"""

import base64
import hashlib
import itertools
import logging
import threading
from typing import Any

import boto3
import requests
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from flask import Flask, Response, request
from flask.typing import ResponseReturnValue
from gcp_storage_emulator.server import create_server
from moto.core import DEFAULT_ACCOUNT_ID
from moto.ebs.models import ebs_backends
from moto.ec2.models import ec2_backends
from moto.server import ThreadedMotoServer
from werkzeug.serving import make_server

REGION = "eu-west-1"
STORAGE = "http://127.0.0.1:9023"
MOTO = "http://127.0.0.1:5000"
FAULTS: list[tuple[str, int, dict[str, str]]] = [
    ("{}", 400, {"x-amzn-ErrorType": "RequestThrottledException"}),
    ("Failed to read block data", 400, {}),
    *[("", status, {}) for status in (429, 500, 503)],
]

front = Flask(__name__)
counter = itertools.count(1)
images: dict[str, dict[str, Any]] = {}
registered: dict[str, str] = {}
deposits: list[bytes] = []
backups: dict[str, bytes] = {}
refusing = threading.Event()
session = requests.Session()
session.trust_env = False


@front.before_request
def fail_now_and_then() -> ResponseReturnValue | None:
    if "Authorization" not in request.headers or (number := next(counter)) % 23 != 4:
        return None
    request.get_data()
    return FAULTS[number // 23 % len(FAULTS)]


@front.route("/refuse")
def refuse() -> ResponseReturnValue:
    refusing.set()
    return ""


@front.route("/state")
def state() -> ResponseReturnValue:
    known = ec2_backends[DEFAULT_ACCOUNT_ID][REGION].snapshots
    hashes = []
    for name, snapshot in ebs_backends[DEFAULT_ACCOUNT_ID][REGION].snapshots.items():
        blocks = sorted(snapshot.blocks.items(), key=lambda item: int(item[0]))
        if name in known:
            hashes.append(hashlib.sha256(b"".join(it.block_data for _, it in blocks)).hexdigest())
    objects = session.get(f"{STORAGE}/storage/v1/b/staging/o").json().get("items", [])
    return {"snapshots": hashes, "registered": registered, "images": images, "objects": objects}


def client(service: str) -> Any:
    keys = {"aws_access_key_id": "id", "aws_secret_access_key": "secret"}
    return boto3.client(service, REGION, endpoint_url=MOTO, config=Config(proxies={}), **keys)


@front.route("/deposit/<platform>", methods=["POST"])
def deposit(platform: str) -> ResponseReturnValue:
    deposits.append(request.get_data())
    if platform == "gce":
        return "projects/p/secrets/keys"
    secret = client("secretsmanager").create_secret(Name="keys", SecretString=deposits[0].decode())
    return str(secret["ARN"])


@front.route("/machines/<platform>", methods=["POST"])
def machines(platform: str) -> ResponseReturnValue:
    if platform == "gce":
        return "running deleted"
    started = client("ec2").run_instances(ImageId="ami-0", MinCount=2, MaxCount=2)
    ids = [instance["InstanceId"] for instance in started["Instances"]]
    client("ec2").terminate_instances(InstanceIds=ids[1:])
    return " ".join(ids)


@front.route("/v1/projects/p/secrets/keys/versions/latest:access")
def google_secret() -> ResponseReturnValue:
    if request.headers["Authorization"] != "Bearer token":
        return "", 401
    return {"payload": {"data": base64.b64encode(deposits[0]).decode()}}


@front.route("/compute/projects/p/zones/europe-west1-b/instances/<name>")
def instance(name: str) -> ResponseReturnValue:
    return {"status": "RUNNING"} if name == "running" else ("", 404)


def forward(server: str) -> Response:
    url, body = server + request.full_path.rstrip("?"), request.get_data()
    reply = session.request(
        request.method, url, data=body, headers=dict(request.headers), allow_redirects=False
    )
    kept = {name: reply.headers[name] for name in ("Location", "Range") if name in reply.headers}
    kept = {name: value.replace(STORAGE + "/", request.host_url) for name, value in kept.items()}
    return Response(reply.content, reply.status_code, kept)


def is_signed() -> bool:
    fields = dict(it.split("=") for it in request.headers["Authorization"].split(" ", 1)[1].split(", "))
    headers = {name: request.headers[name] for name in fields["SignedHeaders"].split(";")}
    copy = AWSRequest(request.method, request.url, headers, request.get_data())
    copy.context["timestamp"] = request.headers["x-amz-date"]
    service = fields["Credential"].split("/")[3]
    signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(Credentials("id", "secret"), service, REGION)
    statement = signer.string_to_sign(copy, signer.canonical_request(copy))
    return bool(signer.signature(statement, copy) == fields["Signature"])


@front.route("/", methods=["POST"])
@front.route("/snapshots", methods=["POST"])
@front.route("/snapshots/<path:_rest>", methods=["POST", "PUT"])
def aws(_rest: str = "") -> ResponseReturnValue:
    if not is_signed():
        return "SignatureDoesNotMatch", 403
    checksum = base64.b64encode(hashlib.sha256(request.get_data()).digest()).decode()
    if request.method == "PUT" and checksum != request.headers["x-amz-Checksum"]:
        return "the checksum is wrong", 400
    if request.method == "PUT" and request.headers["x-amz-content-sha256"] != "UNSIGNED-PAYLOAD":
        return "a block is not to be signed", 403
    if request.form.get("Action") == "RegisterImage":
        if refusing.is_set():
            refusing.clear()
            return "UnauthorizedOperation", 403
        registered.update(request.form)
    return forward(MOTO)


@front.route("/backups/<name>", methods=["PUT"])
def put_backup(name: str) -> ResponseReturnValue:
    is_whole = hashlib.sha256(request.get_data()).hexdigest() == request.headers["x-amz-content-sha256"]
    if not is_signed() or not is_whole:
        return "", 403
    backups[name] = request.get_data()
    return ""


@front.route("/backups")
@front.route("/backups/<name>")
def get_backup(name: str = "") -> ResponseReturnValue:
    return backups[name] if name else "\n".join(backups)


@front.route("/compute/projects/p/global/images", methods=["POST"])
def insert_image() -> ResponseReturnValue:
    image = request.get_json()
    if refusing.is_set():
        refusing.clear()
        return {"name": "refused"}
    bucket, name = image["rawDisk"]["source"].split("/")[3:]
    archive = session.get(f"{STORAGE}/download/storage/v1/b/{bucket}/o/{name}?alt=media").content
    images[image["name"]] = image | {"status": "READY", "sha256": hashlib.sha256(archive).hexdigest()}
    return {"name": "made"}


@front.route("/compute/projects/p/global/operations/<name>")
def operation(name: str) -> ResponseReturnValue:
    error = {"error": {"errors": [{"code": "QUOTA_EXCEEDED"}]}} if name == "refused" else {}
    return {"status": "DONE"} | error


@front.route("/compute/projects/p/global/images/<name>")
def get_image(name: str) -> ResponseReturnValue:
    return images.get(name) or ("", 404)


@front.route("/<path:_rest>", methods=["POST", "PUT", "DELETE"])
def storage(_rest: str) -> ResponseReturnValue:
    return forward(STORAGE) if request.headers["Authorization"] == "Bearer token" else ("", 401)


logging.disable(logging.INFO)
ThreadedMotoServer("127.0.0.1", 5000, verbose=False).start()
create_server("127.0.0.1", 9023, in_memory=True, default_bucket="staging").start()
server = make_server("127.0.0.1", 8999, front, threaded=True)
print("ready", flush=True)
server.serve_forever()
