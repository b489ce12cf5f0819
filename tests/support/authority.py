"""A CA that openssl runs, and its certificates, laid out as Kubernetes mounts a Secret."""

import secrets
import ssl
import subprocess
import tempfile
import time
from pathlib import Path

NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")
NAME = "fleet.test"
DAY = 86400
CONFIG = """
[ca]
default_ca = own
[own]
database = index
new_certs_dir = .
rand_serial = yes
unique_subject = no
default_md = sha256
copy_extensions = copy
policy = policy
[policy]
commonName = optional
"""

# By their names in a Secret: tls.crt, tls.key and ca.crt.
Files = dict[str, str]


class Authority:
    def __init__(self, parent: Path, title: str = "", signer: "Authority | None" = None) -> None:
        """With a `signer` it is an intermediate CA."""
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        (self.folder / "index").touch()
        (self.folder / "config").write_text(CONFIG)
        subject, usage = f"/CN={title or secrets.token_hex(4)}", "keyUsage=critical,keyCertSign"
        line = ["req", "-x509", *NEW_KEY, "-subj", subject, "-addext", usage, "-keyout", "ca.key", "-out", "ca.crt"]
        self._openssl(*line, *(["-CA", signer.folder / "ca.crt", "-CAkey", signer.folder / "ca.key"] if signer else []))
        own = (self.folder / "ca.crt").read_text()
        self.root: str = signer.root if signer else own
        self._chain = own if signer else ""

    def _openssl(self, *line: object) -> str:
        result = subprocess.run(["openssl", *map(str, line)], cwd=self.folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def issue(
        self, name: str = NAME, usages: str = "serverAuth,clientAuth", valid: tuple[int, int] = (-DAY, DAY)
    ) -> Files:
        """`valid` is in seconds from now. The subject is empty, as cert-manager leaves it without a commonName."""
        extensions = ("-addext", f"subjectAltName=critical,DNS:{name}", "-addext", f"extendedKeyUsage={usages}")
        self._openssl("req", "-new", *NEW_KEY, "-subj", "/", *extensions, "-keyout", "tls.key", "-out", "request")
        start, end = (time.strftime("%y%m%d%H%M%SZ", time.gmtime(time.time() + offset)) for offset in valid)
        signing = ("-config", "config", "-cert", "ca.crt", "-keyfile", "ca.key", "-startdate", start, "-enddate", end)
        certificate = self._openssl("ca", "-batch", "-notext", *signing, "-in", "request")
        key = (self.folder / "tls.key").read_text()
        return {"tls.crt": certificate + self._chain, "tls.key": key, "ca.crt": self.root}


class Mount:
    """Each file is a link into `..data`, itself a link, which an update swaps."""

    def __init__(self, parent: Path, files: Files) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self.update(files)
        for name in files:
            (self.folder / name).symlink_to(f"..data/{name}")
        self.certificate, self.key, self.ca = (self.folder / name for name in ("tls.crt", "tls.key", "ca.crt"))
        self.flags = ("--cluster-cert", self.certificate, "--cluster-key", self.key, "--cluster-ca", self.ca)

    def update(self, files: Files) -> None:
        version = Path(tempfile.mkdtemp(dir=self.folder, prefix=".."))
        for name, text in files.items():
            (version / name).write_text(text)
        (self.folder / "..data_tmp").symlink_to(version.name)
        (self.folder / "..data_tmp").replace(self.folder / "..data")

    def context(self, protocol: ssl._SSLMethod = ssl.PROTOCOL_TLS_CLIENT) -> ssl.SSLContext:
        """For a peer in Python that has these files."""
        context = ssl.SSLContext(protocol)
        context.load_cert_chain(self.certificate, self.key)
        context.load_verify_locations(self.ca)
        context.verify_mode = ssl.CERT_REQUIRED
        context.set_alpn_protocols(["h2"])
        return context
