//! The open streams of shards. Each has the number of the call that began it.

use std::collections::BTreeMap;

use dlock::{Client, Guard, Shards};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::{calls, clients, guards};

type Reply = oneshot::Sender<dlock::Result<Guard>>;

static STREAMS: Mutex<BTreeMap<i64, mpsc::UnboundedSender<Reply>>> = Mutex::new(BTreeMap::new());

/// The call lasts as long as the membership, which an interrupt or the client's `close` ends.
pub fn join(call: i64, client: i64, start: impl FnOnce(&Client) -> Shards) {
    let (sender, replies) = mpsc::unbounded_channel();
    let serving = clients::wait(call, client, |client| serve(start(client), replies));
    STREAMS.lock().insert(call, sender);
    calls::start(call, async move {
        _ = serving.await;
        STREAMS.lock().remove(&call);
        Ok(0)
    });
}

/// The call's result is the next guard's token, or 0 once the stream has ended.
pub fn next(call: i64, client: i64, stream: i64) {
    let (reply, answer) = oneshot::channel();
    _ = STREAMS.lock().get(&stream).map(move |stream| stream.send(reply));
    let waiting = clients::wait(call, client, |_| async { answer.await.ok().transpose() });
    calls::start(
        call,
        async move { Ok(waiting.await?.map_or(0, |guard| guards::keep(call, guard))) },
    );
}

async fn serve(
    mut shards: Shards,
    mut replies: mpsc::UnboundedReceiver<Reply>,
) -> dlock::Result<()> {
    while let Some(mut reply) = replies.recv().await {
        let next = tokio::select! {
            biased;
            () = reply.closed() => None,
            next = shards.next() => next,
        };
        if let Some(guard) = next {
            let _ = reply.send(guard);
        }
    }
    Ok(())
}
