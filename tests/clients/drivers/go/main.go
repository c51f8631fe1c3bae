// The Go client's driver. tests/clients/README.md has the protocol.
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"strings"
	"time"

	"dlock.invalid/dlock"
)

// ErrRevoked comes first, because it is an ErrLost too.
var kinds = []struct {
	name string
	err  error
}{
	{"revoked", dlock.ErrRevoked},
	{"lost", dlock.ErrLost},
	{"not-acquired", dlock.ErrNotAcquired},
	{"unreachable", dlock.ErrUnreachable},
	{"invalid", dlock.ErrInvalid},
	{"full", dlock.ErrFull},
	{"refused", dlock.ErrRefused},
	{"not-owner", dlock.ErrNotOwner},
	{"corrupt", dlock.ErrCorrupt},
}

type driver struct {
	client *dlock.Client
	guard  *dlock.Guard
}

func main() {
	var d driver
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		fields := strings.Split(lines.Text(), "\t")
		answer, err := d.run(fields[0], fields[1:])
		if err != nil {
			answer = "error\t" + kind(err) + "\t" + strings.ReplaceAll(err.Error(), "\n", " ")
		}
		fmt.Println(answer)
	}
}

func kind(err error) string {
	for _, kind := range kinds {
		if errors.Is(err, kind.err) {
			return kind.name
		}
	}
	panic(err)
}

func (d *driver) run(command string, arguments []string) (answer string, err error) {
	switch command {
	case "connect":
		d.client, err = dlock.FromEnv()
		return "ok", err
	case "acquire":
		if d.guard, err = d.acquire(arguments[0], arguments[1:]); err != nil {
			return "", err
		}
		return fmt.Sprint("held\t", d.guard.Token()), nil
	case "slot":
		return fmt.Sprint("numbers\t", d.guard.Slot()), nil
	case "tokens":
		return "numbers\t" + strings.Trim(fmt.Sprint(d.guard.Tokens()), "[]"), nil
	case "check":
		if d.guard.Held() {
			return "yes", nil
		}
		return "no", nil
	case "await-loss":
		<-d.guard.Context().Done()
		return "", context.Cause(d.guard.Context())
	case "release":
		return "ok", d.guard.Release()
	case "count":
		for {
			err := d.addOne(arguments[0], arguments[1], arguments[2:])
			if err != nil && !errors.Is(err, dlock.ErrLost) && !errors.Is(err, dlock.ErrUnreachable) && !errors.Is(err, dlock.ErrNotAcquired) {
				log.Fatal(err)
			}
		}
	}
	panic("there is no command " + command)
}

func (d *driver) acquire(name string, fields []string) (*dlock.Guard, error) {
	ctx, acquire := context.Background(), d.client.Acquire
	names, options := []string{name}, [][]dlock.Option{nil}
	add := func(option dlock.Option) { options[len(options)-1] = append(options[len(options)-1], option) }
	for _, field := range fields {
		switch option, value, _ := strings.Cut(field, "="); {
		case option == "and":
			names, options = append(names, value), append(options, nil)
		case option == "tag":
			add(dlock.Tag(value))
		case option == "holder":
			add(dlock.Holder(value))
		case option == "shared":
			add(dlock.Shared())
		case field == "timeout=0":
			acquire = d.client.TryAcquire
		case option == "timeout":
			limit, err := time.ParseDuration(value + "ms")
			if err != nil {
				return nil, err
			}
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, limit)
			defer cancel()
		default:
			panic("there is no option " + field)
		}
	}
	for index := 1; index < len(names); index++ {
		options[0] = append(options[0], dlock.And(names[index], options[index]...))
	}
	return acquire(ctx, name, options[0]...)
}

func (d *driver) addOne(port, name string, options []string) error {
	guard, err := d.acquire(name, options)
	if err != nil {
		return err
	}
	counter, err := net.Dial("tcp", "127.0.0.1:"+port)
	if err != nil {
		return err
	}
	defer counter.Close()
	var value uint64
	fmt.Fprintln(counter, "read", guard.Token())
	if _, err := fmt.Fscanln(counter, &value); err != nil {
		return err
	}
	time.Sleep(20 * time.Millisecond)
	fmt.Fprintln(counter, "write", guard.Token(), value+1)
	if _, err := bufio.NewReader(counter).ReadString('\n'); err != nil {
		return err
	}
	return guard.Release()
}
