// As contend.c, for Go. The waiter is asleep once the runtime's dump of its goroutines says so.
package main

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"
	"time"
)

var (
	mutex   sync.Mutex
	rwlock  sync.RWMutex
	turns   = make(chan bool)
	waited  = make(chan time.Duration)
	isStuck = len(os.Args) > 2
)

func keep() {
	turns <- true
	for dump := make([]byte, 1<<14); ; time.Sleep(200 * time.Microsecond) {
		for _, goroutine := range strings.Split(string(dump[:runtime.Stack(dump, true)]), "\n\n") {
			isParked := strings.Contains(goroutine, "[semacquire") || strings.Contains(goroutine, "[sync.")
			if isParked && strings.Contains(goroutine, "main.wait_") {
				if isStuck {
					fmt.Println("ready")
					os.Stdin.Read(dump[:1])
				}
				time.Sleep(4 * time.Millisecond)
				return
			}
		}
	}
}

//go:noinline
func hold_mutex() { mutex.Lock(); keep(); mutex.Unlock() }

//go:noinline
func wait_mutex() { mutex.Lock(); mutex.Unlock() }

//go:noinline
func hold_reader() { rwlock.Lock(); keep(); rwlock.Unlock() }

//go:noinline
func wait_reader() { rwlock.RLock(); rwlock.RUnlock() }

//go:noinline
func hold_writer() { rwlock.RLock(); keep(); rwlock.RUnlock() }

//go:noinline
func wait_writer() { rwlock.Lock(); rwlock.Unlock() }

func idle_on_group() {
	var group sync.WaitGroup
	group.Add(1)
	group.Wait()
}

func idle_on_condition() {
	condition := sync.NewCond(new(sync.Mutex))
	condition.L.Lock()
	condition.Wait()
}

func take(name string, hold, wait func()) {
	rounds, total := 5, time.Duration(0)
	if isStuck && !strings.Contains(os.Args[2], name) {
		return
	} else if isStuck {
		rounds = 1
	}
	for ; rounds > 0; rounds-- {
		go func() {
			<-turns
			start := time.Now()
			wait()
			waited <- time.Since(start)
		}()
		hold()
		total += <-waited
	}
	fmt.Printf("{\"table\":\"planted\",\"name\":%q,\"waited_ns\":%d}\n", name, total)
}

func main() {
	go idle_on_group()
	go idle_on_condition()
	take("mutex", hold_mutex, wait_mutex)
	take("reader", hold_reader, wait_reader)
	take("writer", hold_writer, wait_writer)
}
