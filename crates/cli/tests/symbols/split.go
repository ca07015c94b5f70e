// Spends three quarters of its time under `most` and the rest under `least`, in each way that its arguments name.
package main

import (
	"os"
	"runtime"
	"syscall"
	"time"
	"unsafe"
)

var sink int

func innermost(n int) int {
	for i := 0; i < 20000; i++ {
		n = n*31 + i // STEP
	}
	return n
}

func inlined(n int) int { return innermost(n) + 1 } // CALL

// It makes no frame, so a chain of frame pointers passes over its caller.
//
//go:noinline
func leaf() { sink = inlined(sink) }

//go:noinline
func descend(depth int, bottom func()) int {
	var room [64]int
	room[depth%64] = depth
	if depth == 0 {
		bottom()
		return 0
	}
	return descend(depth-1, bottom) + room[sink&63]
}

var ways = map[string]func(){
	"plain": leaf,
	"deep":  func() { descend(200, leaf) },
	"systemstack": func() {
		var callers [16]uintptr
		for i := 0; i < 100; i++ {
			runtime.Callers(0, callers[:])
		}
	},
	"vdso": func() {
		for i := 0; i < 1000; i++ {
			time.Now()
		}
	},
}

func threadTime() time.Duration {
	var now syscall.Timespec
	syscall.RawSyscall(syscall.SYS_CLOCK_GETTIME, 3, uintptr(unsafe.Pointer(&now)), 0)
	return time.Duration(now.Nano())
}

//go:noinline
func spend(way string, share time.Duration) {
	if way == "asleep" {
		start := time.Now()
		for left := syscall.NsecToTimespec(int64(share)); syscall.Nanosleep(&left, &left) != nil; {
		}
		println("slept", share/time.Millisecond, time.Since(start).Nanoseconds())
		return
	}
	runtime.LockOSThread()
	for end := threadTime() + share; threadTime() < end; {
		ways[way]()
	}
	runtime.UnlockOSThread()
}

//go:noinline
func most(way string) { spend(way, 30*time.Millisecond) }

//go:noinline
func least(way string) { spend(way, 10*time.Millisecond) }

func work(way string, done chan bool) {
	if way == "morestack" {
		// A new goroutine has a small stack.
		for i := 0; i < 20; i++ {
			grown := make(chan int)
			go func() { grown <- descend(800, func() {}) }()
			<-grown
		}
	} else {
		most(way)
		least(way)
	}
	done <- true
}

func main() {
	println("ready")
	for done, round := make(chan bool), 0; round < 4 || os.Getenv("FOREVER") != ""; round++ {
		for _, way := range os.Args[1:] {
			go work(way, done)
			<-done
		}
	}
}
