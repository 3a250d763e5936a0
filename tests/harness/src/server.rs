//! What the servers that stand in for a user's have in common. They use tokio, so the simulator can run them too.

use std::net::SocketAddr;

use tokio::{
    net::{TcpListener, TcpStream},
    sync::oneshot,
};

/// It stops when it is dropped, and hangs up on its clients.
#[derive(Debug)]
pub struct Server(#[expect(dead_code, reason = "it is kept to be dropped")] oneshot::Sender<()>);

pub fn start<F>(
    address: SocketAddr,
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> (SocketAddr, Server)
where
    F: Future<Output = Option<()>> + Send + 'static,
{
    let (listener, (stop, stopped)) =
        (std::net::TcpListener::bind(address).unwrap(), oneshot::channel());
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.spawn(async move {
            let listener = TcpListener::from_std(listener).unwrap();
            while let Ok((socket, _)) = listener.accept().await {
                let _ = socket.set_nodelay(true);
                tokio::spawn(serve(socket));
            }
        });
        let _ = runtime.block_on(stopped);
        runtime.shutdown_background();
    });
    (address, Server(stop))
}
