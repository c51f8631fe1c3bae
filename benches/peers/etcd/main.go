// The benchmark's worker for etcd's own mutex; cycles/contender.rs gives the protocol.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
)

const leaseSeconds = 15

func main() {
	client, err := clientv3.NewFromURL(os.Args[1])
	check(err)
	// Mutexes of one session do not keep each other out, so each client has its own.
	var sessions []*concurrency.Session
	for orders := bufio.NewScanner(os.Stdin); orders.Scan(); {
		var clients, millis int
		var key, keys string
		_, err := fmt.Sscan(orders.Text(), &clients, &key, &keys, &millis)
		check(err)
		for len(sessions) < clients {
			session, err := concurrency.NewSession(client, concurrency.WithTTL(leaseSeconds))
			check(err)
			sessions = append(sessions, session)
		}
		started := time.Now()
		end := started.Add(time.Duration(millis) * time.Millisecond)
		waits := make([][]string, clients)
		var running sync.WaitGroup
		for index, session := range sessions[:clients] {
			name := key
			if keys != "one" {
				name = fmt.Sprintf("%s-%d", key, index)
			}
			running.Go(func() { waits[index] = cycleUntil(end, concurrency.NewMutex(session, name)) })
		}
		running.Wait()
		fmt.Println(time.Since(started).Microseconds(), strings.Join(slices.Concat(waits...), " "))
	}
}

func cycleUntil(end time.Time, mutex *concurrency.Mutex) (waits []string) {
	for asked := time.Now(); asked.Before(end); asked = time.Now() {
		check(mutex.Lock(context.Background()))
		waits = append(waits, fmt.Sprint(time.Since(asked).Microseconds()))
		check(mutex.Unlock(context.Background()))
	}
	return waits
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
