//! Large files, and the removal of content that nothing refers to.

use abide_proto::id::Digest;
use abide_store::{ContentHolder, SweepOptions};
use abide_store_tests::{TestHome, eventually, plain_run};

#[tokio::test]
async fn content_that_is_stored_again_within_its_grace_stays() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let mut rng = fastrand::Rng::with_seed(1);
    let blobs = vec![b"small".to_vec(), (0..400_000).map(|_| rng.u8(..)).collect()];
    let digests: Vec<_> = blobs.iter().map(|blob| Digest::of_bytes(blob)).collect();
    let sweep = async || {
        let sweep = SweepOptions { org: None, keep: None, grace: std::time::Duration::from_millis(1), dry_run: false };
        store.sweep(sweep, |_| async { false }).await.unwrap()
    };
    store.put_blobs(blobs.clone()).await.unwrap();
    assert_eq!((sweep().await.set_aside, store.known_blobs(&digests).await.unwrap().len()), (2, 0));

    store.put_blobs(blobs.clone()).await.unwrap();
    assert_eq!((sweep().await.contents, store.blob(&digests[1]).await.unwrap()), (0, blobs[1].clone()));
    eventually("their removal", async || sweep().await.set_aside == 0).await;
    assert!(store.blob(&digests[1]).await.is_err());
}

#[tokio::test]
async fn a_file_that_is_uploaded_in_parts_comes_back_whole() {
    let home = TestHome::new().await;
    let store = home.store().await;
    // Random bytes do not compress, so they need two parts.
    let mut content = vec![0; 11 << 20];
    fastrand::Rng::with_seed(1).fill(&mut content);
    let (digest, _) = store.put_file(std::io::Cursor::new(content.clone())).await.unwrap();
    assert!(store.blob(&digest).await.unwrap() == content);
}

#[tokio::test]
async fn an_erasure_keeps_only_the_unused_content_that_a_remaining_session_holds() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let mut sessions = Vec::new();
    for own in ["erased", "kept"] {
        let run = store.create_run(plain_run("o"), Default::default()).await.unwrap();
        let session = store.run(run).await.unwrap().session;
        assert!(!store.erase_sessions("o", &[session]).await.unwrap(), "a live run is not erased");
        store.terminate(run, "ada").await.unwrap();
        store.holding_for(ContentHolder::Session(session)).put_blobs(vec![own.into()]).await.unwrap();
        sessions.push(session);
    }
    let found = Digest::of_bytes(b"found");
    store.put_blobs(vec![b"found".into()]).await.unwrap();
    assert_eq!(store.holding_for(ContentHolder::Session(sessions[1])).known_blobs([&found]).await.unwrap().len(), 1);

    assert!(store.erase_sessions("o", &sessions[..1]).await.unwrap());
    store.erase_unused_content().await.unwrap();
    for (blob, is_kept) in [("erased", false), ("kept", true), ("found", true)] {
        assert_eq!(store.blob(&Digest::of_bytes(blob.as_bytes())).await.is_ok(), is_kept, "{blob}");
    }
}
