"""The processor time of one request to S3, by each library that could make it."""

import io
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import boto3
from botocore.config import Config

from benchmarks.bench import Bench
from benchmarks.measuring import spread
from ckptflow.stores.locations import open_store
from tests.minio import ACCESS_KEY, SECRET_KEY
from tests.support import PROJECT

_WORK = {"1 kB": (1000, 400), "16 MiB": (16 << 20, 24)}  # the size, and how many


def _drain(reply) -> None:
    while reply.read(1 << 20):
        pass


def _with_boto3():
    """With all that can be switched off."""
    config = Config(
        parameter_validation=False,
        s3={"payload_signing_enabled": False},
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    client = boto3.Session().client("s3", config=config)

    def send(key, body):
        if body:
            client.put_object(Bucket="bench", Key=key, Body=body)
        else:
            _drain(client.get_object(Bucket="bench", Key=key)["Body"])

    return send


def _with_urllib3():
    client = open_store("s3://bench").bucket.client

    def send(key, body):
        with client.open("PUT" if body else "GET", key, {}, body) as reply:
            _drain(reply)

    return send


def _with_awscrt():
    sys.path.append(str(PROJECT / ".tools/awscrt"))  # in .venv, botocore would use it too
    from awscrt import auth, http, s3

    keys = auth.AwsCredentialsProvider.new_static(ACCESS_KEY, SECRET_KEY)
    signing = s3.create_default_s3_signing_config(region="us-east-1", credential_provider=keys)
    plain = s3.S3RequestTlsMode.DISABLED
    client = s3.S3Client(region="us-east-1", tls_mode=plain, signing_config=signing)
    host = os.environ["AWS_ENDPOINT_URL"].partition("//")[2]

    def send(key, body):
        headers = http.HttpHeaders([("Host", host), ("Content-Length", str(len(body or b"")))])
        client.make_request(
            type=s3.S3RequestType.DEFAULT,
            operation_name="PutObject" if body else "GetObject",
            request=http.HttpRequest(
                "PUT" if body else "GET", f"/bench/{key}", headers, body and io.BytesIO(body)
            ),
            on_body=lambda **_: None,
        ).finished_future.result()

    return send


def routes(bench: Bench) -> None:
    with bench.minio(), ThreadPoolExecutor(8) as pool:
        ways = [("botocore, urllib3", _with_urllib3()), ("boto3", _with_boto3())]
        ways.append(("awscrt", _with_awscrt()))
        for title, (size, count) in _WORK.items():
            keys, body = [str(number) for number in range(count)], os.urandom(size)
            costs = {name: [] for name, _ in ways}
            for turn in (number % len(ways) for number in range(bench.repeats)):
                for name, send in ways[turn:] + ways[:turn]:
                    began = time.process_time()
                    for each in (body, None):
                        list(pool.map(send, keys, [each] * count))
                    costs[name].append((time.process_time() - began) / count * 1000)
            print(f"\nA PUT and a GET of {title}: CPU ms, this / first ({bench.repeats} rounds)")
            for name, runs in costs.items():
                ratios = [a / b for a, b in zip(runs, costs[ways[0][0]], strict=True)]
                print(f"  {name:20}{spread(runs):>24}{spread(ratios):>24}", flush=True)
