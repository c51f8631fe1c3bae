//! The native methods of `dev.dlock.Native`.
//!
//! Java holds numbers and never pointers, so no call in any order can reach freed memory. A method
//! that takes a `call` returns at once, and its answer comes through `firstAnswer`. So Java threads
//! wait in Java, where they can be interrupted, and the thread that renews locks never enters the
//! JVM, where the collector could stop it.

#[cfg(panic = "abort")]
compile_error!("a panic would end the JVM: build with the profile `clients`");

mod calls;
mod clients;
mod failure;
mod guards;
mod requests;
mod shards;

use std::time::Duration;

use dlock::{Client, RemoteConfig};
use jni::errors::{Result, ThrowRuntimeExAndDefault};
use jni::objects::{JClass, JLongArray, JObjectArray, JString};
use jni::{Env, EnvUnowned};

use self::failure::Failure;

/// Runs the body of a native method. A panic or a JNI error becomes a Java exception.
fn run<'local, T: Default>(
    mut env: EnvUnowned<'local>,
    body: impl FnOnce(&mut Env<'local>) -> Result<T>,
) -> T {
    let in_runtime = |env: &mut Env<'local>| {
        let _runtime = calls::RUNTIME.enter();
        body(env)
    };
    env.with_env(in_runtime).resolve::<ThrowRuntimeExAndDefault>()
}

fn optional_text(env: &Env, text: &JString) -> Result<Option<String>> {
    (!text.is_null()).then(|| text.try_to_string(env)).transpose()
}

fn texts(env: &mut Env, array: &JObjectArray<JString>) -> Result<Vec<String>> {
    let length = array.len(env)?;
    let text = |index| {
        let element = array.get_element(env, index)?;
        let text = element.try_to_string(env);
        env.delete_local_ref(element);
        text
    };
    (0..length).map(text).collect()
}

fn lock_words(
    env: &mut Env,
    locks: &JObjectArray<JObjectArray<JString>>,
) -> Result<Vec<Vec<String>>> {
    let length = locks.len(env)?;
    let words = |index| {
        let lock = locks.get_element(env, index)?;
        let words = texts(env, &lock);
        env.delete_local_ref(lock);
        words
    };
    (0..length).map(words).collect()
}

/// Java passes a negative number for a duration that is not set.
fn optional_duration(nanos: i64) -> Option<Duration> {
    nanos.try_into().ok().map(Duration::from_nanos)
}

fn failure_or_null<'local>(
    env: &mut Env<'local>,
    failure: Option<Failure>,
) -> Result<JString<'local>> {
    failure.map_or(Ok(JString::default()), |failure| env.new_string(failure.encode()))
}

#[unsafe(no_mangle)]
extern "system" fn Java_dev_dlock_Native_firstAnswer<'local>(
    env: EnvUnowned<'local>,
    _: JClass,
    numbers: JLongArray,
) -> JString<'local> {
    run(env, |env| {
        let (call, outcome) = calls::first_answer();
        numbers.set_region(env, 0, &[call, *outcome.as_ref().unwrap_or(&0)])?;
        failure_or_null(env, outcome.err())
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_dev_dlock_Native_removeFirstAnswer(env: EnvUnowned, _: JClass) {
    run(env, |_| {
        calls::remove_first_answer();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_dev_dlock_Native_connect<'local>(
    env: EnvUnowned<'local>,
    _: JClass,
    call: i64,
    url: JString,
    settings: JObjectArray<'local, JString<'local>>,
) {
    run(env, |env| {
        let url = url.try_to_string(env)?;
        let settings = texts(env, &settings)?;
        clients::open(call, async move { clients::builder(&url, &settings)?.connect().await });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_dev_dlock_Native_connectToOperator(
    env: EnvUnowned,
    _: JClass,
    call: i64,
    server: JString,
    token_file: JString,
    ca_file: JString,
) {
    run(env, |env| {
        let config = RemoteConfig {
            server: server.try_to_string(env)?,
            token_file: token_file.try_to_string(env)?.into(),
            ca_file: optional_text(env, &ca_file)?.map(Into::into),
        };
        clients::open(call, async { Client::remote(config) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_dev_dlock_Native_fromEnv(env: EnvUnowned, _: JClass, call: i64) {
    run(env, |_| {
        clients::open(call, Client::from_env());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_dev_dlock_Native_close(env: EnvUnowned, _: JClass, call: i64, client: i64) {
    run(env, |_| {
        clients::close(call, client);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_dev_dlock_Native_acquire(
    env: EnvUnowned,
    _: JClass,
    call: i64,
    client: i64,
    locks: JObjectArray<JObjectArray<JString>>,
    timeout_nanos: i64,
) {
    run(env, |env| {
        let locks = lock_words(env, &locks)?;
        let describe = |client: &Client| requests::describe(client, &locks);
        clients::acquire(call, client, describe, optional_duration(timeout_nanos));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_dev_dlock_Native_joinShards(
    env: EnvUnowned,
    _: JClass,
    call: i64,
    client: i64,
    locks: JObjectArray<JObjectArray<JString>>,
    count: i32,
) {
    run(env, |env| {
        let (locks, count) = (lock_words(env, &locks)?, count.try_into().unwrap_or(0));
        shards::join(call, client, |client| requests::describe(client, &locks).shards(count));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_dev_dlock_Native_nextShard(
    env: EnvUnowned,
    _: JClass,
    call: i64,
    client: i64,
    stream: i64,
) {
    run(env, |_| {
        shards::next(call, client, stream);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_dev_dlock_Native_grant<'local>(
    env: EnvUnowned<'local>,
    _: JClass,
    guard: i64,
) -> JLongArray<'local> {
    run(env, |env| {
        let numbers = guards::grant(guard);
        let array = JLongArray::new(env, numbers.len())?;
        array.set_region(env, 0, &numbers)?;
        Ok(array)
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_dev_dlock_Native_interrupt(env: EnvUnowned, _: JClass, call: i64) {
    run(env, |_| {
        clients::interrupt(call);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_dev_dlock_Native_loss<'local>(
    env: EnvUnowned<'local>,
    _: JClass,
    guard: i64,
) -> JString<'local> {
    run(env, |env| failure_or_null(env, guards::check(guard).err()))
}

#[unsafe(no_mangle)]
extern "system" fn Java_dev_dlock_Native_awaitLoss(
    env: EnvUnowned,
    _: JClass,
    call: i64,
    guard: i64,
) {
    run(env, |_| {
        guards::await_loss(call, guard);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_dev_dlock_Native_release(
    env: EnvUnowned,
    _: JClass,
    call: i64,
    guard: i64,
    keep_nanos: i64,
) {
    run(env, |_| {
        guards::release(call, guard, optional_duration(keep_nanos));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_dev_dlock_Native_discard(env: EnvUnowned, _: JClass, guard: i64) {
    run(env, |_| {
        guards::discard(guard);
        Ok(())
    })
}
