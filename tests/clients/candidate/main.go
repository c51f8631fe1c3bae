// A candidate in an election, for the tests and the benchmark. SIGTERM stops it gracefully.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"dlock.invalid/dlock"
	"dlock.invalid/dlock/clientgo"
)

var (
	way        = flag.String("way", "elect", "elect, client-go (with dlock's lock) or lease (client-go alone)")
	name       = flag.String("lock", "", "the name of the DistributedLock or the Lease")
	namespace  = flag.String("namespace", "", "the Lease's namespace")
	journal    = flag.String("journal", os.DevNull, "the file to which the leader keeps adding its token")
	windDown   = flag.Duration("wind-down", 0, "how long the work goes on after it is told to stop")
	ignoreLoss = flag.Bool("ignore-loss", false, "set an OnLost that does nothing")
	stay       = flag.Bool("stay", false, "keep running after the election has ended")

	// The defaults are those of kube-controller-manager and controller-runtime.
	leaseDuration = flag.Duration("lease", 15*time.Second, "client-go's LeaseDuration")
	renewDeadline = flag.Duration("renew-deadline", 10*time.Second, "client-go's RenewDeadline")
	retryPeriod   = flag.Duration("retry", 2*time.Second, "client-go's RetryPeriod")
	release       = flag.Bool("release", false, "client-go's ReleaseOnCancel")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	fmt.Println("stands")
	switch *way {
	case "elect":
		if err := must(dlock.FromEnv()).Elect(ctx, *name, work); err != nil && !errors.Is(err, context.Canceled) {
			log.Fatal(err)
		}
	case "client-go":
		config := clientgo.Config{Name: *name}
		if *ignoreLoss {
			config.OnLost = func(error) {}
		}
		lock := must(clientgo.New(must(dlock.FromEnv()), config))
		runElector(ctx, lock, func() uint64 { token, _ := lock.Token(); return token })
	case "lease":
		cluster := must(clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG")))
		config := resourcelock.ResourceLockConfig{Identity: fmt.Sprint(os.Getpid())}
		lock := must(resourcelock.NewFromKubeconfig(resourcelock.LeasesResourceLock, *namespace, *name, config, cluster, *renewDeadline))
		runElector(ctx, lock, func() uint64 { return 0 })
	default:
		log.Fatalf("there is no way %q", *way)
	}
	fmt.Println("stopped")
	if *stay {
		time.Sleep(time.Hour)
	}
}

// runElector keeps the rule of ReleaseOnCancel: the work ends before the elector's context does.
func runElector(stopping context.Context, lock resourcelock.Interface, token func() uint64) {
	var working sync.Mutex
	electing, stopElecting := context.WithCancel(context.Background())
	context.AfterFunc(stopping, func() {
		if *release {
			working.Lock()
		}
		stopElecting()
	})
	leaderelection.RunOrDie(electing, leaderelection.LeaderElectionConfig{
		Lock:            lock,
		LeaseDuration:   *leaseDuration,
		RenewDeadline:   *renewDeadline,
		RetryPeriod:     *retryPeriod,
		ReleaseOnCancel: *release,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(leading context.Context) {
				working.Lock()
				defer working.Unlock()
				leading, cancel := context.WithCancel(leading)
				defer context.AfterFunc(stopping, cancel)()
				_ = work(leading, token())
			},
			OnStoppedLeading: func() {},
		},
	})
}

func work(ctx context.Context, token uint64) error {
	fmt.Println("leads at", time.Now().UnixNano())
	file := must(os.OpenFile(*journal, os.O_WRONLY|os.O_APPEND, 0))
	defer file.Close()
	for ctx.Err() == nil {
		must(fmt.Fprintln(file, token))
		select {
		case <-ctx.Done():
		case <-time.After(10 * time.Millisecond):
		}
	}
	for end := time.Now().Add(*windDown); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
		must(fmt.Fprintln(file, token))
	}
	return nil
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
