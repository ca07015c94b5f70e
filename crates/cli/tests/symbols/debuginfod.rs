//! The settings of elfutils' debuginfod client.

use std::fs;
use std::path::PathBuf;

use perfscope_testkit::{Run, TempDir, perfscope, require, scratch};

use crate::symbols::debug_files::stripped;
use crate::symbols::programs::{copy_to, shell};

const NAMED: &str =
    "inner at nested.c:4\n (inlined by) middle at nested.c:5\n (inlined by) outer at nested.c:6\n";
const UNNAMED: &str = "?? ??:0\n";

/// A stripped `app`, and its debug file in the folder `the server`.
struct Scene {
    folder: TempDir,
    address: u64,
    stores: TempDir,
    served: PathBuf,
}

impl Scene {
    fn new() -> Self {
        let (folder, address, id) = stripped();
        let (root, place) = (folder.path(), format!("the server/buildid/{id}/debuginfo"));
        let served = copy_to(&root.join("aside/debug"), root, &place);
        Self { folder, address, stores: scratch(), served }
    }

    /// With an empty store.
    fn symbolize(&self, urls: &str) -> Run {
        let store = self.stores.path().join("store");
        let _ = fs::remove_dir_all(&store);
        let run = perfscope!("symbolize", "-fipse", "app", format!("{:x}", self.address));
        let run = run.current_dir(self.folder.path()).env("PERFSCOPE_STORE", store);
        let run =
            run.with(|command| command.env_remove("SSL_CERT_DIR").env_remove("SSL_CERT_FILE"));
        run.env("DEBUGINFOD_URLS", urls).env("NO_PROXY", "127.0.0.1")
    }
}

#[test]
fn a_folder_can_be_a_server_and_none_is_asked_under_a_policy_that_is_not_kept() {
    let scene = Scene::new();
    let url = format!("file://{}/the%20server/", scene.folder.path().display());
    for urls in ["URL", "file:///none ima:ignore URL", "ima:enforcing ima:ignore URL ima:enforcing"]
    {
        let output = scene.symbolize(&urls.replace("URL", &url)).success();
        assert_eq!((&*output.stdout, &*output.stderr), (NAMED, ""));
    }
    for (urls, policy) in
        [("ima:enforcing URL ima:ignore URL", "ima:enforcing"), ("ima:enforce URL", "ima:enforce")]
    {
        let output = scene.symbolize(&urls.replace("URL", &url)).success();
        assert_eq!(output.says(&format!("cannot keep {policy};")).stdout, UNNAMED);
    }
    fs::remove_file(&scene.served).unwrap();
    Run::new("mkfifo").arg(&scene.served).success();
    assert_eq!(scene.symbolize(&url).success().says("not a regular file").stdout, UNNAMED);
}

#[test]
fn a_private_server_gets_its_headers_and_is_trusted_by_its_certificate() {
    const SERVER: &str = "import http.server, ssl
class Private(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        known = (self.headers['Authorization'], self.headers['X-Team']) == ('Bearer a:b', 'x')
        super().do_GET() if known else self.send_error(401)
server, context = http.server.HTTPServer(('127.0.0.1', 0), Private), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain('../ours.pem', '../ours.key')
server.socket = context.wrap_socket(server.socket, server_side=True)
print(f'https://127.0.0.1:{server.server_port}', flush=True)
server.serve_forever()";
    require!(program("openssl"), program("python3"));
    let scene = Scene::new();
    let root = scene.folder.path();
    shell(
        root,
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout ours.key -out ours.pem \
         -subj /CN=ours -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    );
    fs::write(root.join("headers"), "Authorization: Bearer a:b\r\n\nno-colon-secret\nX-Team: x")
        .unwrap();
    let server =
        Run::new("python3").args(["-c", SERVER]).current_dir(root.join("the server")).spawn();
    server.wait_for_stdout("https://");
    let url = server.stdout();
    let with = |certificates, headers| {
        let run = scene.symbolize(url.trim()).env("SSL_CERT_FILE", certificates);
        run.env("DEBUGINFOD_HEADERS_FILE", headers).success()
    };
    let output = with("ours.pem", "headers").says("line 3 of headers");
    assert!(output.stdout == NAMED && !output.stderr.contains("secret"), "{output}");
    assert_eq!(
        with("ours.pem", "none").says("cannot read DEBUGINFOD_HEADERS_FILE").says("401").stdout,
        UNNAMED
    );
    assert_eq!(with("none", "headers").says("SSL_CERT_FILE gives no certificate").stdout, UNNAMED);
    let untrusting = scene.symbolize(url.trim()).env("DEBUGINFOD_HEADERS_FILE", "headers");
    assert_eq!(untrusting.success().says("certificate").stdout, UNNAMED);
}
